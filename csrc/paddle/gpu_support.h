// What lets our ops take tensors on a GPU. It is a library of its own, which only nvcc can build
// and only a job under the nccl backend loads.
#pragma once

#include "core/device/device.h"
#include "paddle/phi/api/include/tensor.h"

namespace pdc {

struct GpuSupport {
  int (*device_of)(const paddle::Tensor& tensor);  // or Tensor::kHost
  phi::Place (*place_of)(int device);
  // For the GPU of the executor that calls.
  std::unique_ptr<Device> (*make_device)(HostGroup& host);
};

inline const GpuSupport* gpu_support = nullptr;

}  // namespace pdc

// The first is that library's, and ops/loader.py hands its result to the second.
extern "C" const pdc::GpuSupport* pdc_gpu_support();
extern "C" void pdc_use_gpu_support(const pdc::GpuSupport* support);
