// fp16, bf16, int8 and onebit, in the formats of core/kernels/block_formats.h. Each is one pass.
#pragma once

#include "cuda/kernels/state.h"

namespace pdc::gpu {

// Whole blocks of a tensor, but for the last.
struct BlockRun {
  float* values;
  char* wire;    // on a multiple of 4 bytes, with room up to the next one after its end
  size_t place;  // of its residual
  size_t count;
  float kept = 1;  // of its residual
};

// What the workers have sent to a server. Each one's bytes lie `stride` after the one before's,
// and the first's lie `distance` after where their sum is to go.
struct Contributions {
  ptrdiff_t distance;
  size_t stride;
  const float* weights;  // on the device
  int workers;
};

// Packs the values plus their residual.
void encode(cudaStream_t stream, BlockFormat format, const std::vector<BlockRun>& runs,
            CodecState state);
// Packs the weighted sum plus its residual. The runs need no values.
void serve(cudaStream_t stream, BlockFormat format, const std::vector<BlockRun>& runs,
           CodecState state, Contributions from);
// Sets the flag if a scale is not finite.
void decode(cudaStream_t stream, BlockFormat format, const std::vector<BlockRun>& runs, int* flag);

}  // namespace pdc::gpu
