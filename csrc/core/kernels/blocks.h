// Kernels for the formats in block_formats.h. Each is one pass over memory: a block stays in the
// first cache from when its scale is found until its codes and its residual are written.
#pragma once

#include "core/kernels/block_formats.h"
#include "core/kernels/copy.h"

namespace pdc {

// What was still unsent before a step, and where to leave what is unsent after it. These are two
// places, so that a step can be taken back. Both are null for a codec without a residual.
struct Residual {
  const float* before = nullptr;
  float* after = nullptr;
  float kept = 1;  // the part of `before` that a block's kernel adds to the values

  PDC_SHARED Residual from(size_t index) const {
    return after ? Residual{before + index, after + index, kept} : Residual{};
  }
  PDC_SHARED Residual keeping(float part) const { return {before, after, part}; }
};

// For finite values, all sets of kernels give the same bits.
struct BlockKernels {
  size_t (*bytes)(size_t count);
  // Packs the values plus their residual.
  void (*encode)(const float* values, Residual residual, char* wire, size_t count, Stores stores);
  // Returns whether all scales were finite.
  bool (*decode)(const char* wire, float* values, size_t count, Stores stores);
  // Adds the decoded values times the weight to the totals.
  void (*add)(const char* wire, float weight, float* totals, size_t count);
};

enum class BlockFormat { kFp16, kBf16, kInt8, kOneBit };

const BlockKernels& portable_block_kernels(BlockFormat format);
// The best that this processor has.
const BlockKernels& block_kernels(BlockFormat format);

}  // namespace pdc
