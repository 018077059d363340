#pragma once

#include <variant>
#include <vector>

#include "core/training/tensor.h"

namespace pdc {

// The sum of one bucket's gradients over several runs. Half floats are summed in float32.
class Accumulator {
 public:
  void add(const std::vector<Tensor>& gradients);
  // Replaces the gradients by the mean of them and the `runs - 1` that were added, and starts anew.
  void finish(const std::vector<Tensor>& gradients, int runs);

 private:
  template <typename Visit>
  void for_each(const std::vector<Tensor>& gradients, Visit visit);

  std::variant<std::vector<float>, std::vector<double>> sums_;
};

}  // namespace pdc
