// Sums over each channel of a tensor, and a correction by channel: the passes of BatchNorm.
#pragma once

#include "core/base/tensor.h"

namespace pdc {

// The tensor's axes before its channels, the channels, and those after them.
struct Channels {
  size_t outer, count, inner;

  size_t values_in_each() const { return outer * inner; }
};

// For each channel, with d = x - centre: the sum of y, and that of y * d. With no `y`, it is d.
void add_up_channels(Channels channels, const Tensor& x, const Tensor* y, const double* centres,
                     double* sums, double* products);
// y += offset + slope * (x - centre)
void add_to_channels(Channels channels, const Tensor& x, const Tensor& y, const double* centres,
                     const double* offsets, const double* slopes);

}  // namespace pdc
