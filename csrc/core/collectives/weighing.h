// A weighted mean, taken level by level: threads, ranks of a host, hosts. Each member shows the
// mean weight of its replicas beside its call. Its data is multiplied by that over the group's mean
// weight, and the rest is as in a plain mean. So equal weights change no bit.
#pragma once

#include <vector>

namespace pdc {

// The weight of a replica that takes part with no data. It counts only if none has more. One that
// does not take part has 0.
constexpr double kNoData = 1e-200;

struct Weighing {
  double weight;  // this member's, and after settle() the group's
  // How many replicas each member stands for, in any unit. None if all stand for as many.
  std::vector<double> sizes = {};
  // By member, after settle(). None if their weights are equal.
  std::vector<double> factors = {};

  void settle(std::vector<double> weights);
  double factor_of(int member) const { return factors.empty() ? 1 : factors[member]; }
};

}  // namespace pdc
