#pragma once

#include <memory>
#include <vector>

#include "core/base/buffer.h"
#include "core/base/dtype.h"

namespace pdc {

// The memory of one of the framework's tensors.
struct Tensor {
  char* data;
  size_t bytes;
  DType dtype;
  std::shared_ptr<void> owner;  // keeps the memory alive

  size_t count() const { return bytes / size_of(dtype); }
};

inline Buffer buffer_over(const std::vector<Tensor>& tensors) {
  Buffer buffer;
  for (const Tensor& tensor : tensors) buffer.append(tensor.data, tensor.bytes);
  return buffer;
}

}  // namespace pdc
