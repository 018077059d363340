#include "core/collectives/weighing.h"

#include <algorithm>
#include <numeric>

namespace pdc {

void Weighing::settle(std::vector<double> weights) {
  factors.clear();
  weight = weights.front();
  if (std::equal(weights.begin() + 1, weights.end(), weights.begin())) return;
  sizes.resize(weights.size(), 1);
  const double replicas = std::accumulate(sizes.begin(), sizes.end(), 0.0);
  weight = std::inner_product(weights.begin(), weights.end(), sizes.begin(), 0.0) / replicas;
  factors = std::move(weights);
  // With room for rounding. Any real weight is far larger.
  const auto has_data = [](double each) { return each > 2 * kNoData; };
  for (double& each : factors) each = has_data(weight) && !has_data(each) ? 0 : each / weight;
}

}  // namespace pdc
