#include "core/collectives/net/host_sum.h"

namespace pdc {

HostSum::Node HostSum::weigh(int first, int width) {
  const std::vector<double>& sizes = merge_.weighing->sizes;
  if (width == 1) return {weights_[first], sizes.empty() ? 1 : sizes[first]};
  const size_t middle = first + width / 2;
  if (middle >= weights_.size()) return weigh(first, width / 2);
  nodes_.resize(weights_.size());
  Weighed& own = nodes_[middle];
  if (!own.node) {
    const Node low = weigh(first, width / 2), high = weigh(middle, width / 2);
    own.node = {low.weight, low.replicas + high.replicas};
    if (low.weight != high.weight) {
      Weighing halves{0, {low.replicas, high.replicas}};
      halves.settle({low.weight, high.weight});
      own.node->weight = halves.weight;
      own.factors = std::move(halves.factors);
    }
  }
  return *own.node;
}

void HostSum::add_halves(int first, int distance, const char* low, const char* high, char* output,
                         size_t bytes) {
  reduction_.dtype = merge_.dtype;
  reduction_.op = merge_.op;
  reduction_.scale = size_t(2 * distance) >= weights_.size() ? merge_.scale : 1;
  reduction_.inputs = {low, high};
  reduction_.outputs = {output};
  if (merge_.weighing) {
    weigh(first, 2 * distance);
    reduction_.factors = nodes_[first + distance].factors;
  }
  reduce(reduction_, bytes / size_of(merge_.dtype));
}

void HostSum::add(int member, int distance, char* own, const char* theirs, size_t bytes) {
  const bool is_low = (member & distance) == 0;
  add_halves(member & -(2 * distance), distance, is_low ? own : theirs, is_low ? theirs : own, own,
             bytes);
}

void HostSum::add_all(const std::vector<char*>& inputs, char* output, size_t bytes) {
  if (!is_tree(merge_.dtype)) {
    merge_.prepare(reduction_);
    reduction_.inputs.assign(inputs.begin(), inputs.end());
    reduction_.outputs = {output};
    return reduce(reduction_, bytes / size_of(merge_.dtype));
  }
  constexpr size_t kCachedBytes = 16 << 10;
  const int size = inputs.size();
  for (size_t at = 0; at < bytes; at += kCachedBytes) {
    for (int distance = 1; distance < size; distance *= 2) {
      for (int first = 0; first + distance < size; first += 2 * distance) {
        char* const sum = 2 * distance >= size ? output : inputs[first];
        add_halves(first, distance, inputs[first] + at, inputs[first + distance] + at, sum + at,
                   std::min(kCachedBytes, bytes - at));
      }
    }
  }
}

void HostSum::settle() const {
  if (merge_.weighing) merge_.weighing->settle(weights_);
}

}  // namespace pdc
