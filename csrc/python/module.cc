#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <climits>

#include "core/base/error.h"
#include "core/control/callers.h"
#include "core/control/process.h"
#include "python/module.h"

namespace {

int count_callers(const std::vector<long>& noted) {
  if (!nanobind::is_alive()) return INT_MAX;
  // Not by nanobind's guard, which must not throw: at exit, Python ends a thread that waits here.
  const PyGILState_STATE state = PyGILState_Ensure();
  int count = INT_MAX;
  try {
    const auto callers = nanobind::module_::import_("paddle_collective.ops.callers");
    count = nanobind::cast<int>(callers.attr("count")(noted));
  } catch (nanobind::python_error& error) {
    error.discard_as_unraisable("paddle-collective's search for a deadlock");
  }
  PyGILState_Release(state);
  return count;
}

pdc::Key load_key() {
  const nanobind::gil_scoped_acquire held;
  try {
    const auto found = nanobind::module_::import_("paddle_collective.ops.key").attr("load")();
    const auto attribute = [&](const char* name) {
      return nanobind::cast<std::string>(found.attr(name));
    };
    return {attribute("secret"), attribute("origin")};
  } catch (const nanobind::python_error& error) {
    throw pdc::CommunicationError(nanobind::str(error.value()).c_str());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  // A communicator that is still open at exit is no fault.
  nanobind::set_leak_warnings(false);
  pdc::python::define_communicator(module);
  pdc::python::define_elastic(module);
  pdc::python::define_rendezvous(module);
  pdc::python::define_shards(module);
  pdc::python::define_training(module);
  module.def("leave_jobs", &pdc::leave_jobs);
  module.def("note_caller", &pdc::note_caller);
  pdc::set_caller_counter(count_callers);
  pdc::set_key_source(load_key);
}
