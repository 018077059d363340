// Weighted means, and BatchNorm's passes.
#include <cmath>
#include <random>

#include "core/kernels/channels.h"
#include "programs.h"

TEST(a_weighted_mean_leaves_out_replicas_with_no_data) {
  in_every_team([](pdc::HostGroup& host) {
    std::mt19937 random(5);  // the same on all
    for (int round = 0; round < 12; ++round) {
      std::vector<double> weights(host.replicas());
      double total = 0, weighted = 0;
      for (int replica = 0; replica < host.replicas(); ++replica) {
        weights[replica] = round == 0 ? 0 : random() % 3 * 2.5;
        total += weights[replica];
        weighted += weights[replica] * replica;
      }
      const double own = weights[host.replica()];
      std::vector<double> values(round % 2 ? 5 : 9'001,
                                 own == 0 && total > 0 ? NAN : host.replica());
      pdc::Buffer buffer = pdc::buffer_over({over(values, DType::kFloat64)});
      buffer.weight = std::max(own, pdc::kNoData);
      host.run(mean_of(DType::kFloat64), buffer);
      const double expected = total > 0 ? weighted / total : (host.replicas() - 1) / 2.0;
      for (const double each : values) CHECK(std::abs(each - expected) < 1e-14);
    }
  });
}

TEST(factors_give_the_same_bits_in_every_kernel) {
  std::mt19937 random(6);
  std::normal_distribution<float> normal;
  std::vector<float> first(1'001), second(first), unread(first.size(), NAN), fast(first),
      plain(first);
  for (size_t i = 0; i < first.size(); ++i) first[i] = normal(random), second[i] = normal(random);
  const auto bytes = [](std::vector<float>& values) { return over(values, DType::kFloat32).data; };
  pdc::Reduction reduction{
      DType::kFloat32, 1 / 3.0, {bytes(first), bytes(unread), bytes(second)}, {bytes(fast)}};
  reduction.factors = {0.7, 0, 2.3};
  pdc::reduce(reduction, first.size());
  reduction.outputs = {bytes(plain)};
  pdc::reduce_portable(reduction, 0, first.size());
  CHECK(fast == plain);
  CHECK(std::abs(fast.back() - (0.7 * first.back() + 2.3 * second.back()) / 3) < 1e-6);
}

TEST(channels_are_summed_and_corrected_in_any_layout) {
  std::mt19937 random(7);
  for (const pdc::Channels channels : {pdc::Channels{3, 5, 1}, {2, 3, 4}, {1, 2, 37}, {0, 2, 3}}) {
    std::vector<double> x(channels.values_in_each() * channels.count), y(x),
        centres(channels.count);
    for (auto* values : {&x, &y, &centres}) {
      for (double& each : *values) each = random() % 9;
    }
    std::vector<double> sums(channels.count), products(sums), expected_y(y);
    const pdc::Tensor of_x = over(x, DType::kFloat64), of_y = over(y, DType::kFloat64);
    add_up_channels(channels, of_x, &of_y, centres.data(), sums.data(), products.data());
    add_to_channels(channels, of_x, of_y, centres.data(), sums.data(), products.data());
    std::vector<double> expected_sums(channels.count), expected_products(channels.count);
    for (size_t i = 0; i < x.size(); ++i) {
      const size_t c = i / channels.inner % channels.count;
      expected_sums[c] += expected_y[i];
      expected_products[c] += expected_y[i] * (x[i] - centres[c]);
      expected_y[i] += sums[c] + products[c] * (x[i] - centres[c]);
    }
    CHECK(sums == expected_sums && products == expected_products && y == expected_y);
  }
}
