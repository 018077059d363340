// Sums over the values of a tensor, and over the runs that make one update.
#pragma once

#include "core/base/tensor.h"
#include "cuda/runtime.h"

namespace pdc::gpu {

enum class Term { kValue, kSquare };
// Leaves one sum for each tensor. The order of adding is fixed, so a run repeats bit for bit.
void add_up(cudaStream_t stream, Term term, const std::vector<Tensor>& tensors, Scratch& scratch,
            double* sums);

// As core's Accumulator. `sums` has the gradients' values end to end, half floats as float32.
// With a `total` of 0 it adds them. Otherwise it replaces them by the mean, and starts anew.
void accumulate(cudaStream_t stream, const std::vector<Tensor>& gradients, char* sums,
                double factor, double total);
// As core's Device.
void scale(cudaStream_t stream, const std::vector<Tensor>& tensors, double factor);

}  // namespace pdc::gpu
