#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/replica/plans.h"
#include "python/module.h"

namespace pdc::python {
namespace {

Spec spec_from(nanobind::handle given) {
  namespace nb = nanobind;
  if (given.is_none()) return {};
  if (nb::isinstance<nb::str>(given)) return nb::cast<std::string>(given);
  if (nb::hasattr(given, "_asdict")) return spec_from(given.attr("_asdict")());
  if (nb::isinstance<nb::dict>(given)) {
    Spec::Record fields;
    for (const auto [name, value] : nb::borrow<nb::dict>(given)) {
      fields.emplace_back(nb::cast<std::string>(name), spec_from(value));
    }
    return fields;
  }
  if (!nb::isinstance<nb::iterable>(given)) return nb::cast<double>(given);
  Spec::List items;
  for (const nb::handle each : given) items.push_back(spec_from(each));
  return items;
}

auto pieces_of(nanobind::handle setup, size_t member) {
  std::vector<std::tuple<std::string, size_t, size_t, size_t, size_t>> pieces;
  for (const auto& each : codec_pieces(CodecSetup::all_in(spec_from(setup)), member)) {
    pieces.emplace_back(each.kind, each.tensor, each.first, each.count, each.place);
  }
  return pieces;
}

nanobind::bytes gather_between_steps(int64_t handle, Call::Kind kind, const nanobind::bytes& own) {
  std::string data(own.c_str(), own.size());
  {
    nanobind::gil_scoped_release released;
    data = find_replica(handle)->gather_from_ranks(kind, std::move(data));
  }
  return nanobind::bytes(data.data(), data.size());
}

nanobind::bytes accumulated(int64_t handle, int bucket) {
  const std::string sums = find_replica(handle)->algorithm().sums(bucket);
  return nanobind::bytes(sums.data(), sums.size());
}

void resume(int64_t handle, uint64_t steps, const std::vector<nanobind::bytes>& sums) {
  std::vector<std::string_view> views;
  for (const nanobind::bytes& each : sums) views.emplace_back(each.c_str(), each.size());
  find_replica(handle)->resume(steps, views);
}

}  // namespace

void define_training(nanobind::module_& module) {
  nanobind::enum_<Call::Kind>(module, "Occasion")
      .value("SAVE", Call::Kind::kSaveCheckpoint)
      .value("LOAD", Call::Kind::kLoadCheckpoint)
      .value("SYNCHRONIZE", Call::Kind::kSynchronize)
      .value("STARTUP", Call::Kind::kInit)
      .value("ELASTIC", Call::Kind::kElastic)
      .value("JOIN", Call::Kind::kJoin);
  module.def("begin_join", [](int64_t handle) {
    const auto replica = find_replica(handle);
    replica->steps().require_closed();
    replica->join().begin();
  });
  module.def("abandon_join", [](int64_t handle, const std::string& cause) {
    find_replica(handle)->join().abandon(cause);
  });
  module.def("has_started", &has_started);
  module.def("expect_threads", &expect_threads);
  module.def("set_threads_run", &set_threads_run);
  module.def("ops_begun", &ops_begun);
  module.def("fail_team", &fail_team);
  module.def("codec_sizes", [](nanobind::handle setup) {
    return codec_sizes(CodecSetup::all_in(spec_from(setup)));
  });
  module.def("codec_pieces", &pieces_of);
  module.def("gather_between_steps", &gather_between_steps);
  module.def("steps_begun", [](int64_t handle) { return find_replica(handle)->steps().count(); });
  module.def("was_set", [](int64_t handle, size_t variable, const nanobind::bytes& values) {
    return find_replica(handle)->drift().was_set(variable, values.c_str(), values.size());
  });
  module.def("note_feed", &note_feed);
  module.def("expect_changes",
             [](int64_t handle) { find_replica(handle)->algorithm().expect_changes(); });
  module.def("add_plan",
             [](const std::string& key, nanobind::handle spec) { add_plan(key, spec_from(spec)); });
  module.def("close_plan", &close_plan);
  module.def("accumulated", &accumulated);
  module.def("resume", &resume);
}

}  // namespace pdc::python
