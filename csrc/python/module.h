#pragma once

#include <nanobind/nanobind.h>

namespace pdc::python {

void define_communicator(nanobind::module_& module);
void define_elastic(nanobind::module_& module);
void define_rendezvous(nanobind::module_& module);
void define_shards(nanobind::module_& module);
void define_training(nanobind::module_& module);

}  // namespace pdc::python
