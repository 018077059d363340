#pragma once

#include <nanobind/nanobind.h>

namespace pdc::python {

// What ops/communicator.py calls.
void define_communicator(nanobind::module_& module);

}  // namespace pdc::python
