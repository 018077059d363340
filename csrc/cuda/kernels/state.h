// What a step's kernels read on the device, so that the host need not wait for it.
#pragma once

#include "core/base/tensor.h"
#include "core/kernels/blocks.h"
#include "cuda/runtime.h"

namespace pdc::gpu {

// One bucket's part of both copies of a codec's state. As in core's Compressor, the count of steps
// says which copy is read.
struct CodecState {
  float* first_copy = nullptr;  // null if the codec has no state
  size_t stride = 0;
  const int64_t* steps = nullptr;

  __device__ Residual at(size_t place) const {
    if (!first_copy) return {};
    const size_t read = *steps & 1;
    return {first_copy + read * stride + place, first_copy + (1 - read) * stride + place};
  }
};

// A rate, or a power of beta. The framework keeps some of these on the host.
struct Scalar {
  char* on_device = nullptr;
  DType dtype = DType::kFloat64;
  double value = 1;

  static Scalar of(const Tensor& tensor) {
    if (tensor.device == Tensor::kHost) return {nullptr, tensor.dtype, scalar_in(tensor)};
    return {tensor.data, tensor.dtype};
  }

  __device__ double get() const {
    double found = value;
    if (on_device) visit([&](auto* own) { found = wide(*own); });
    return found;
  }
  __device__ void set(double to) const {
    visit([&](auto* own) { *own = static_cast<std::decay_t<decltype(*own)>>(to); });
  }

 private:
  template <typename Visit>
  __device__ void visit(Visit with) const {
    if (dtype == DType::kFloat32) return with(reinterpret_cast<float*>(on_device));
    if (dtype == DType::kFloat64) return with(reinterpret_cast<double*>(on_device));
    if (dtype == DType::kFloat16) return with(reinterpret_cast<Float16*>(on_device));
    with(reinterpret_cast<BFloat16*>(on_device));
  }
};

// Multiplies each tensor's one value by its factor, on the host at once.
void scale_scalars(cudaStream_t stream, const std::vector<std::pair<Tensor, double>>& scalars);
// Sets one value in each tensor, all of which are on the device.
void set_scalars(cudaStream_t stream, const double* values, const std::vector<Tensor>& tensors);
// Counts a step unless either says that it is spoiled, and clears the flag.
void count_step(cudaStream_t stream, int64_t* steps, int* flag, bool is_spoiled);

}  // namespace pdc::gpu
