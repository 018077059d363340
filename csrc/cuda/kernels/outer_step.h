// The step of core/kernels/outer_step.h, before and after its deltas travel.
#pragma once

#include "core/kernels/outer_step.h"
#include "cuda/runtime.h"

namespace pdc::gpu {

void measure_deltas(cudaStream_t stream, const OuterOperands& state,
                    const std::vector<Tensor>& deltas);
void apply_deltas(cudaStream_t stream, const OuterOperands& state,
                  const std::vector<Tensor>& deltas, OuterOptimizer outer);

}  // namespace pdc::gpu
