#pragma once

#include "core/base/tensor.h"
#include "cuda/runtime.h"

namespace pdc::gpu {

// Adds core's checksum() of each tensor to its sum. Both are on the device.
void add_checksums(cudaStream_t stream, const std::vector<Tensor>& tensors, uint64_t* sums);

}  // namespace pdc::gpu
