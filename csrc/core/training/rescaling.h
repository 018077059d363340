// Brings what is unsent into the units of a new loss scale. All is in the host's memory.
#pragma once

#include <string>

#include "core/codecs/codec.h"
#include "core/training/tensor.h"

namespace pdc {

// `state` is one copy of a worker's.
void rescale_codec_state(const std::vector<CodecSetup>& buckets, const Tensor& state,
                         double factor);
// Of an Accumulator, for gradients of that dtype.
void rescale_sums(std::string& sums, DType dtype, double factor);

}  // namespace pdc
