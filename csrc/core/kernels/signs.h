// The arithmetic of one bit a value. Eight signs make a byte, with the first in the top bit, and 1
// for a value that is not below zero. So every count is a multiple of 8.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pdc {

// All sets of kernels give the same bits.
struct SignKernels {
  // Packs the signs of values + residual, and returns the sum of their squares.
  double (*pack)(const float* values, const float* residual, uint8_t* signs, size_t count);
  // Adds scale or -scale to each total.
  void (*add)(const uint8_t* signs, float scale, float* totals, size_t count);
  // Leaves in the residual what `sent_scale` times the packed signs has not said, and replaces the
  // values by `scale` times these other signs.
  void (*settle)(float* values, float* residual, float sent_scale, const uint8_t* signs,
                 float scale, size_t count);
};

const SignKernels& portable_sign_kernels();
// The best that this processor has.
const SignKernels& sign_kernels();

}  // namespace pdc
