#pragma once

#include "cuda/nccl/comm_stream.h"

namespace pdc::gpu {

std::unique_ptr<Device> make_device(HostGroup& host, Gpu gpu);

// Its parts. Kernels run on the framework's stream, and transfers on ours.
std::unique_ptr<Group> make_group(CommStream& comm);
std::unique_ptr<Compressor> make_compressor(CommStream& comm, Compressor::Setup setup);
std::unique_ptr<MomentumKernel> make_momentum_kernel(CommStream& comm,
                                                     std::vector<MomentumRule> rules);

template <typename T>
Tensor tensor_over(const CommStream& comm, T* data, size_t count, DType dtype = DType::kByte) {
  return {reinterpret_cast<char*>(data), count * sizeof(T), dtype, nullptr, comm.device().number};
}

}  // namespace pdc::gpu
