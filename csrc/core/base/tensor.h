#pragma once

#include <map>
#include <memory>
#include <vector>

#include "core/base/buffer.h"
#include "core/base/dtype.h"
#include "core/base/error.h"

namespace pdc {

// The memory of one of the framework's tensors.
struct Tensor {
  static constexpr int kHost = -1;

  char* data;
  size_t bytes;
  DType dtype;
  std::shared_ptr<void> owner;  // keeps the memory alive
  int device = kHost;

  size_t count() const { return bytes / size_of(dtype); }
  template <typename T>
  T* values() const {
    return reinterpret_cast<T*>(data);
  }
  // So many values, from the `first` on.
  Tensor part(size_t first, size_t values) const {
    return {data + first * size_of(dtype), values * size_of(dtype), dtype, owner, device};
  }
};
using Tensors = std::vector<Tensor>;

inline double scalar_in(const Tensor& tensor) {
  return with_float_type(tensor.dtype, [&](auto type) -> double {
    return static_cast<Wide<decltype(type)>>(*tensor.values<decltype(type)>());
  });
}

inline void set_scalar(const Tensor& tensor, double value) {
  with_float_type(tensor.dtype, [&](auto type) {
    *tensor.values<decltype(type)>() = static_cast<decltype(type)>(value);
  });
}

inline void require_declared_size(bool has_it) {
  if (has_it) return;
  throw CommunicationError(
      "a parameter has another size or dtype than the program declares. Load or set it with the "
      "declared ones.");
}

// A tensor with memory of its own, not yet filled.
inline Tensor new_tensor(size_t bytes, DType dtype) {
  const std::shared_ptr<char[]> memory(new char[bytes]);
  return {memory.get(), bytes, dtype, memory};
}

inline Buffer buffer_over(const std::vector<Tensor>& tensors) {
  Buffer buffer;
  for (const Tensor& tensor : tensors) buffer.append(tensor.data, tensor.bytes);
  return buffer;
}

inline std::map<DType, Buffer> buffers_by_dtype(const std::vector<Tensor>& tensors) {
  std::map<DType, Buffer> buffers;
  for (const Tensor& tensor : tensors) buffers[tensor.dtype].append(tensor.data, tensor.bytes);
  return buffers;
}

}  // namespace pdc
