// Joins csrc/cuda to a GPU build of Paddle.
#include <dlfcn.h>

#include "../gpu_support.h"
#include "cuda/device/device.h"

// Paddle's headers declare these only beside those of cuDNN and other libraries, which need not be
// installed. They are weak, so that this file also links against a CPU build.
#define PDC_FROM_PADDLE(symbol) asm(symbol) __attribute__((weak))
int paddle_device() PDC_FROM_PADDLE("_ZN3phi8backends3gpu18GetCurrentDeviceIdEv");
// Tensor::stream() const, which gives the present device's whatever the tensor.
cudaStream_t paddle_stream(const paddle::Tensor*) PDC_FROM_PADDLE("_ZNK6paddle6Tensor6streamEv");
void* paddle_nccl() PDC_FROM_PADDLE("_ZN3phi7dynload16GetNCCLDsoHandleEv");
void* paddle_cublas() PDC_FROM_PADDLE("_ZN3phi7dynload18GetCublasDsoHandleEv");

namespace {

pdc::gpu::Lookup in_library(void* (*open)()) {
  return [open](const char* name) -> void* {
    try {
      void* const library = open();
      return library ? dlsym(library, name) : nullptr;
    } catch (const std::exception&) {
      return nullptr;  // Paddle has logged where it looked
    }
  };
}

const pdc::GpuSupport kSupport{
    [](const paddle::Tensor& tensor) -> int {
      return tensor.is_gpu() ? tensor.place().GetDeviceId() : pdc::Tensor::kHost;
    },
    [](int device) -> phi::Place { return phi::GPUPlace(device); },
    [](pdc::HostGroup& host) {
      const auto stream = [any = paddle::Tensor()] { return paddle_stream(&any); };
      return pdc::gpu::make_device(
          host, {paddle_device(), stream, in_library(paddle_nccl), in_library(paddle_cublas)});
    }};

}  // namespace

const pdc::GpuSupport* pdc_gpu_support() {
  return paddle_device && paddle_stream && paddle_nccl && paddle_cublas ? &kSupport : nullptr;
}
