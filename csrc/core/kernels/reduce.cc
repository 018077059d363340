#include "core/kernels/reduce.h"

#include <algorithm>

namespace pdc {
namespace {

// Block by block, so that the compiler can vectorise each loop for whatever processor it targets.
template <typename T>
void reduce_blocks(const Reduction& reduction, size_t begin, size_t end) {
  constexpr size_t kBlock = 256;
  const auto scale = static_cast<Wide<T>>(reduction.scale);
  Wide<T> sums[kBlock];
  for (size_t at = begin; at < end; at += kBlock) {
    const size_t count = std::min(kBlock, end - at);
    const T* first = reinterpret_cast<const T*>(reduction.inputs[0]) + at;
    for (size_t i = 0; i < count; ++i) sums[i] = static_cast<Wide<T>>(first[i]);
    for (size_t k = 1; k < reduction.inputs.size(); ++k) {
      const T* input = reinterpret_cast<const T*>(reduction.inputs[k]) + at;
      for (size_t i = 0; i < count; ++i) sums[i] += static_cast<Wide<T>>(input[i]);
    }
    for (char* bytes : reduction.outputs) {
      T* output = reinterpret_cast<T*>(bytes) + at;
      for (size_t i = 0; i < count; ++i) output[i] = static_cast<T>(sums[i] * scale);
    }
  }
}

}  // namespace

void reduce_portable(const Reduction& reduction, size_t begin, size_t end) {
  with_float_type(reduction.dtype,
                  [&](auto type) { reduce_blocks<decltype(type)>(reduction, begin, end); });
}

void reduce(const Reduction& reduction, size_t count) {
  reduce_portable(reduction, reduce_avx2(reduction, count), count);
}

}  // namespace pdc
