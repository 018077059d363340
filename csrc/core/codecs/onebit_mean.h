// The mean over ranks at one bit a value, with error feedback (Tang et al., 2021).
//
// Each rank serves one chunk. It gets all ranks' signs for that chunk and their scales, takes the
// mean, and gives all the signs and the scale of that.
#pragma once

#include "core/collectives/hierarchy.h"

namespace pdc {

// The values in a chunk: the count is padded with zeros, so that each has whole bytes of signs.
inline size_t onebit_chunk(size_t count, size_t ranks) {
  return (count + 8 * ranks - 1) / (8 * ranks) * 8;
}

// Replaces the call's count of values. `worker_error` has a chunk for each rank, and `server_error`
// one. If anything on any rank is not finite, all values become NaN and no error changes.
void onebit_mean(Hierarchy& ranks, const Call& call, float* values, float* worker_error,
                 float* server_error);

}  // namespace pdc
