#pragma once

#include <cstddef>
#include <vector>

#include "core/base/dtype.h"
#include "core/base/shared.h"

namespace pdc {

// Every output becomes scale * (input 0 + input 1 + ...). An output may be one of the inputs.
// Inputs are added in order, so the result does not depend on how the data was cut into pieces.
// Half floats are added in float32 and rounded once. Another `op` takes the place of the sum, and
// works as in NumPy: integers wrap around, bools are logical, and NaN wins a minimum or maximum.
struct Reduction {
  DType dtype;
  double scale;
  std::vector<const char*> inputs;
  std::vector<char*> outputs;
  Op op = Op::kSum;
  // None, or in a sum of floats one for each input. An input with a factor of 0 is not read.
  std::vector<double> factors = {};
};

// With a factor of 0, even a NaN counts for nothing.
template <typename T>
PDC_SHARED T weighed(T value, double factor) {
  return factor == 0 ? 0 : value * static_cast<T>(factor);
}

// Multiplies in place. A factor of 0 leaves zeros, whatever was there.
void scale(DType dtype, char* values, size_t count, double factor);

// Runs the best kernel that this processor has. All kernels give the same bits.
void reduce(const Reduction& reduction, size_t count);

// Works on the elements from `begin` up to `end`.
void reduce_portable(const Reduction& reduction, size_t begin, size_t end);

// Works on as many whole vectors as fit, and returns the number of elements done:
// none on a processor without AVX2, or for anything but a sum of floats.
size_t reduce_avx2(const Reduction& reduction, size_t count);

}  // namespace pdc
