// Gradients that every replica gets as they are, and not as their mean.
#pragma once

#include "core/base/tensor.h"
#include "core/collectives/host_group.h"

namespace pdc {

// Fills each replica's part from that replica. `memory` is held meanwhile.
void share_parts(HostGroup& host, Call call, const std::vector<Buffer>& parts,
                 const Tensors& memory);

// The rows of one embedding that replicas have looked up, as tensors of any length: the ids, and
// the gradients of what was found. Only these travel, however large the embedding is.
class SparseRows {
 public:
  // Floats are multiplied by the factor.
  void add(const Tensors& tensors, double factor);
  // Forgets the rows, but not the tensors: a rank that has run out of data still gathers those.
  void discard() {
    for (Added& each : added_) each.bytes.clear();
  }
  // For each tensor, all that any replica has added, in replica order. Starts anew.
  // Each multiplies its floats by `scale`, and by its `weight` over the mean of all weights.
  Tensors gather(HostGroup& host, Call call, double scale, double weight);
  // In the last gather().
  bool had_unequal_weights() const { return !weighing_.factors.empty(); }

 private:
  struct Added {
    DType dtype;
    std::vector<char> bytes;
  };
  std::vector<Added> added_;
  Weighing weighing_{1};
};

}  // namespace pdc
