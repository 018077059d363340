// An outer optimizer's step, from the change of some parameters since their snapshots:
//   delta = mean(snapshot - parameter); velocity = momentum * velocity + delta;
//   parameter = snapshot = snapshot - rate * (delta + momentum * velocity).
// Without momentum the velocities are left alone. A delta has its parameter's dtype, or float32.
#pragma once

#include "core/base/tensor.h"

namespace pdc {

// The lists have the same shapes, but there may be no velocities.
struct OuterOperands {
  Tensors parameters, snapshots, velocities;
};

struct OuterOptimizer {
  double rate = 1;
  double momentum = 0;
};

template <typename T, typename Delta>
PDC_SHARED void measure_deltas(const T* parameter, const T* snapshot, Delta* delta, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    delta[i] = static_cast<Delta>(wide(snapshot[i]) - wide(parameter[i]));
  }
}

template <typename T, typename Delta>
PDC_SHARED void apply_deltas(T* parameter, T* snapshot, T* velocity, const Delta* delta,
                             size_t count, OuterOptimizer outer) {
  const Wide<T> rate = outer.rate, momentum = outer.momentum;
  for (size_t i = 0; i < count; ++i) {
    Wide<T> change = wide(delta[i]);
    if (momentum != 0) {
      velocity[i] = static_cast<T>(momentum * wide(velocity[i]) + change);
      change += momentum * wide(velocity[i]);
    }
    parameter[i] = snapshot[i] = static_cast<T>(wide(snapshot[i]) - rate * change);
  }
}

}  // namespace pdc
