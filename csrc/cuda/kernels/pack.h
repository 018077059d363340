// Moves many tensors in one launch, at any alignment.
#pragma once

#include <optional>

#include "core/base/tensor.h"
#include "cuda/runtime.h"

namespace pdc::gpu {

struct Move {
  const char* from;
  char* to;
  size_t count;  // of bytes
};
void copy(cudaStream_t stream, const std::vector<Move>& moves);

// The same tensors end to end in scratch memory, each on a multiple of 16 bytes.
class Flat {
 public:
  // With a `dtype`, each has as many values of that. The bytes between them are left as they are.
  Flat(cudaStream_t stream, Scratch& scratch, const std::vector<Tensor>& tensors,
       std::optional<DType> dtype = {});

  const Tensor& whole() const { return whole_; }
  const std::vector<Tensor>& parts() const { return parts_; }

 private:
  Tensor whole_;
  std::vector<Tensor> parts_;
};

// Pairwise. Where dtypes differ, one of the two is float32.
void copy(cudaStream_t stream, const std::vector<Tensor>& from, const std::vector<Tensor>& to);
// Between a buffer's stretches and the same bytes in one piece.
void pack(cudaStream_t stream, const Buffer& from, char* to);
void unpack(cudaStream_t stream, const char* from, const Buffer& to);

struct Scaling {
  const float* from;
  float* to;
  size_t count;
};
void scale(cudaStream_t stream, const std::vector<Scaling>& scalings, float factor);

struct Floats {
  float* values;
  size_t count;
};
// Sets the flag if any value is not finite.
void flag_non_finite(cudaStream_t stream, const std::vector<Floats>& all, int* flag);
void fill_with_zeros(cudaStream_t stream, const std::vector<Floats>& all);
void fill_with_nan_if(cudaStream_t stream, const std::vector<Floats>& all, const int* flag);

}  // namespace pdc::gpu
