// Between Paddle's tensors and core's.
#pragma once

#include <memory>
#include <vector>

#include "core/base/error.h"
#include "core/base/tensor.h"
#include "gpu_support.h"
#include "paddle/phi/api/include/tensor.h"
#include "paddle/phi/api/include/tensor_utils.h"
#include "paddle/phi/core/dense_tensor.h"

namespace pdc {

using Memory = std::shared_ptr<phi::Allocation>;

// Paddle 2.6 hides the accessors of these members from custom ops.
struct DenseMembers : phi::DenseTensor {
  static Memory& holder(phi::DenseTensor& tensor) { return tensor.*&DenseMembers::holder_; }
  static phi::DenseTensorMeta& meta(phi::DenseTensor& tensor) {
    return tensor.*&DenseMembers::meta_;
  }
};

inline phi::DenseTensor& dense(const paddle::Tensor& tensor) {
  return static_cast<phi::DenseTensor&>(*tensor.impl());
}

inline Memory& holder_of(const paddle::Tensor& tensor) {
  return DenseMembers::holder(dense(tensor));
}

// Makes `tensor`, and the variable behind it, stand for the shape and memory of `other`.
inline void become(const paddle::Tensor& tensor, const paddle::Tensor& other) {
  holder_of(tensor) = holder_of(other);
  DenseMembers::meta(dense(tensor)) = dense(other).meta();
}

inline DType core_dtype(phi::DataType dtype) {
  switch (dtype) {
    case phi::DataType::FLOAT16:
      return DType::kFloat16;
    case phi::DataType::BFLOAT16:
      return DType::kBFloat16;
    case phi::DataType::FLOAT32:
      return DType::kFloat32;
    case phi::DataType::FLOAT64:
      return DType::kFloat64;
    default:
      return DType::kByte;
  }
}

[[noreturn]] inline void refuse_place(int device) {
  if (device != Tensor::kHost) {
    throw CommunicationError(
        text("only contiguous tensors on GPU ", device,
             " can be sent. Run the startup program and the main one on the same GPU."));
  }
  throw CommunicationError(
      "only contiguous tensors on the CPU can be sent. Use Executor(paddle.CPUPlace()), or select "
      "the device before transpile() and use backend=\"auto\".");
}

// It may be on the host, or on that device.
inline Tensor core_tensor(const paddle::Tensor& tensor, int device = Tensor::kHost) {
  phi::DenseTensor& values = dense(tensor);
  Tensor view{nullptr, 0, core_dtype(values.dtype()), holder_of(tensor)};
  if (values.numel() == 0) return view;
  if (!values.initialized()) {
    throw CommunicationError(
        "a tensor that is to be sent has no value. Run the startup program first, and load "
        "whatever it does not initialise.");
  }
  if (device != Tensor::kHost) view.device = gpu_support->device_of(tensor);
  const bool is_near = view.device == Tensor::kHost ? tensor.is_cpu() : view.device == device;
  if (!is_near || !values.meta().is_contiguous()) refuse_place(device);
  view.data = static_cast<char*>(values.data());
  view.bytes = values.numel() * phi::SizeOf(values.dtype());
  return view;
}

// The owner goes just before the tensor's memory.
inline void keep_alive(const paddle::Tensor& tensor, std::shared_ptr<const void> owner) {
  const auto both = std::make_shared<std::pair<Memory, std::shared_ptr<const void>>>(
      holder_of(tensor), std::move(owner));
  holder_of(tensor) = Memory(both, both->first.get());
}

// A tensor over `data`, which keeps `owner` alive.
inline paddle::Tensor tensor_over(void* data, const std::vector<int64_t>& shape,
                                  phi::DataType dtype, std::shared_ptr<void> owner) {
  // Not through its deleter: in some versions from_blob() keeps only the first that it is given.
  paddle::Tensor tensor =
      paddle::from_blob(data, shape, dtype, phi::DataLayout::NCHW, phi::CPUPlace());
  keep_alive(tensor, std::move(owner));
  return tensor;
}

}  // namespace pdc
