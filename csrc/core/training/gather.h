// Gradients that every replica gets as they are, and not as their mean.
#pragma once

#include "core/collectives/team.h"
#include "core/training/tensor.h"

namespace pdc {

// Every replica's dense gradients, for an optimizer that takes them in turn.
class GradientTurns {
 public:
  void gather(Seat& seat, Call call, const std::vector<Tensor>& gradients);
  // Overwrites the gradients with one replica's, divided by the number of replicas.
  // The turn after the last replica's gives the sum of all turns.
  void take(size_t turn, const std::vector<Tensor>& gradients) const;

 private:
  std::vector<Tensor> by_replica_;
};

// The rows of one embedding that replicas have looked up, as tensors of any length: the ids, and
// the gradients of what was found. Only these travel, however large the embedding is.
class SparseRows {
 public:
  void add(const std::vector<Tensor>& tensors);
  // For each tensor, all that any replica has added, in replica order. Starts anew.
  // Floats are multiplied by `scale`.
  std::vector<Tensor> gather(Seat& seat, Call call, double scale);

 private:
  struct Added {
    DType dtype;
    std::vector<char> bytes;
  };
  std::vector<Added> added_;
};

}  // namespace pdc
