#pragma once

#include <string>
#include <vector>

#include "core/collectives/communicator.h"
#include "core/training/tensor.h"

namespace pdc {

// Finds replicas whose parameters have come apart, for example because one rank loaded weights.
class DriftCheck {
 public:
  // The first `trained` of the variables are those that the optimizer writes.
  DriftCheck(std::vector<std::string> names, size_t trained)
      : names_(std::move(names)), trained_(trained) {}

  // Compares checksums before steps 1, 2, 4 ... 64 and every 100th, counted from the last
  // restart(). Throws on all ranks if they differ, and then compares again at the next step.
  // A difference that rounding in the optimizer explains is mended from rank 0 instead.
  void before_step(Communicator& communicator, uint64_t step, const std::vector<Tensor>& variables);
  // The variables have just been set anew.
  void restart() { steps_ = 0; }

 private:
  void compare(Communicator& communicator, Call call, const std::vector<Tensor>& variables);

  const std::vector<std::string> names_;
  const size_t trained_;
  uint64_t steps_ = 0;
  bool warned_ = false;
};

}  // namespace pdc
