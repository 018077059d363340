#pragma once

#include <nanobind/nanobind.h>

namespace pdc::python {

// For plans that have no op of ours to compare them, and whose library connects by itself.
void define_rendezvous(nanobind::module_& module);

}  // namespace pdc::python
