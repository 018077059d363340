// In place of csrc/paddle/gpu/support.cc: a CPU build of Paddle plays the GPU's executor. Its
// kernels run in their caller, which is what the simulator's stream 0 does.
#include "../stand_ins.h"
#include "cuda/device/device.h"
#include "gpu_support.h"

const pdc::GpuSupport* pdc_gpu_support() {
  static const pdc::GpuSupport support{
      [](const paddle::Tensor&) { return 0; }, [](int) -> phi::Place { return phi::CPUPlace(); },
      [](pdc::HostGroup& host) {
        const auto stream = []() -> cudaStream_t { return nullptr; };
        return pdc::gpu::make_device(host,
                                     {0, stream, find_in_nccl_stand_in, find_in_cublas_stand_in});
      }};
  return &support;
}

extern "C" void pdc_fail_nccl_after(int calls) { nccl_faults.calls_left = calls; }
