#pragma once

#include "core/collectives/pieces.h"

namespace pdc {

// How the members' values become one, in the same bits whichever way they have travelled.
//
// It is a tree: members pair at distance 1, then 2, then 4, and one without a partner passes
// through. Each node is a weighted mean of its own. Half floats would be rounded anew at each node,
// so one member adds up all of those, in order.
class HostSum {
 public:
  static bool is_tree(DType dtype) { return !is_float(dtype) || size_of(dtype) > 2; }

  // `weights` are by member, and need be there only by the time that those members' values are.
  HostSum(const Merge& merge, const std::vector<double>& weights)
      : merge_(merge), weights_(weights) {}

  // For that member's node at that distance: adds its partner's sum to its own.
  void add(int member, int distance, char* own, const char* theirs, size_t bytes);
  // Overwrites the inputs, which are by member. The output may be one of them.
  void add_all(const std::vector<char*>& inputs, char* output, size_t bytes);
  // Once all weights are there.
  void settle() const;

 private:
  struct Node {
    double weight, replicas;
  };

  Node weigh(int first, int width);
  void add_halves(int first, int distance, const char* low, const char* high, char* output,
                  size_t bytes);

  const Merge merge_;
  const std::vector<double>& weights_;
  // By the first member of each node's upper half.
  struct Weighed {
    std::optional<Node> node;
    std::vector<double> factors;
  };
  std::vector<Weighed> nodes_;
  Reduction reduction_{};
};

}  // namespace pdc
