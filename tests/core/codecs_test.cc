// The codecs' kernels, and what holds of every codec on any layout of replicas.
#include <cmath>
#include <numeric>
#include <random>

#include "core/base/hash.h"
#include "core/device/compressor.h"
#include "core/kernels/factors.h"
#include "core/kernels/largest.h"
#include "teams.h"

namespace {

using Floats = std::vector<float>;

// Of very different sizes, with ties and zeros among them.
Floats wild_floats(size_t count, std::mt19937& random) {
  const float scale = std::ldexp(1.0f, static_cast<int>(random() % 120) - 60);
  Floats values(count);
  for (float& value : values) {
    const float normal = std::normal_distribution<float>()(random);
    value = scale * (random() % 4 == 0 ? std::round(normal) : normal * normal * normal);
  }
  return values;
}

bool have_same_bits(const Floats& left, const Floats& right) {
  return std::equal(left.begin(), left.end(), right.begin(), right.end(), [](float a, float b) {
    return pdc::bit_cast<uint32_t>(a) == pdc::bit_cast<uint32_t>(b);
  });
}

// After a failure, other threads may use a tensor until they let go of its owner.
pdc::Tensor owned(const Floats& values) {
  const pdc::Tensor tensor = pdc::new_tensor(values.size() * sizeof(float), DType::kFloat32);
  std::copy(values.begin(), values.end(), tensor.values<float>());
  return tensor;
}

// One replica's compressor, with a bucket for each shape.
class Compressing {
 public:
  Compressing(pdc::HostGroup& host, const Layout& layout, const std::string& codec, double setting,
              const std::vector<pdc::Shape>& shapes) {
    const size_t hosts = *std::max_element(layout.host_of.begin(), layout.host_of.end()) + 1;
    std::vector<pdc::CodecSetup> buckets;
    for (const pdc::Shape& shape : shapes) {
      buckets.push_back({codec, setting, hosts > 1 ? hosts : layout.host_of.size(), {shape}});
    }
    state_ = owned(Floats(2 * pdc::codec_sizes(buckets).first));
    compressor_ = pdc::make_cpu_compressor(host, {buckets, 0, over(steps_, DType::kInt64), state_});
  }

  std::vector<Floats> step(std::vector<Floats> buckets) {
    std::vector<pdc::Tensor> tensors;
    for (size_t i = 0; i < buckets.size(); ++i) {
      tensors.push_back(owned(buckets[i]));
      compressor_->start(mean_of(DType::kFloat32), i, {tensors[i]}, pdc::Team::Waiting::kLater);
    }
    for (size_t i = 0; i < buckets.size(); ++i) {
      compressor_->wait(i);
      std::copy_n(tensors[i].values<float>(), buckets[i].size(), buckets[i].begin());
    }
    compressor_->end_step(false);
    return buckets;
  }

  Floats state() const {
    const auto begin = state_.values<float>() + steps_[0] % 2 * (state_.count() / 2);
    return {begin, begin + state_.count() / 2};
  }

 private:
  std::vector<int64_t> steps_{0};
  pdc::Tensor state_{};
  std::unique_ptr<pdc::Compressor> compressor_;
};

const std::pair<std::string, double> kWithResidual[] = {
    {"int8", 0}, {"onebit", 0}, {"topk", 0.03}, {"powersgd", 2}};

Floats normal_floats(size_t count, std::mt19937& random) {
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

// What this replica's state still owes to the sum of the means. Its one bucket has one slice.
std::vector<double> owed_by(pdc::HostGroup& host, const Layout& layout, const Floats& state,
                            size_t count, bool serves) {
  const int rank = host.channel().job().rank, own = layout.host_of[rank];
  const auto& hosts = layout.host_of;
  const bool is_one_host =
      std::count(hosts.begin(), hosts.end(), own) == host.channel().job().size();
  const double replicas =
      is_one_host ? 1 : std::count(hosts.begin(), hosts.end(), own) * host.threads();
  std::vector<double> owed(state.begin(), state.begin() + count);
  for (double& each : owed) each *= replicas / host.replicas();
  const size_t first = (count + 15) / 16 * 16, chunk = serves ? state.size() - first : 0;
  for (size_t i = 0, at = (is_one_host ? rank : own) * chunk; i < chunk && at < count; ++i) {
    owed[at++] += state[first + i];
  }
  return owed;
}

}  // namespace

TEST(block_kernels_agree_and_keep_what_they_do_not_send) {
  using pdc::BlockFormat;
  std::mt19937 random(7);
  for (int trial = 0; trial < 200; ++trial) {
    const auto format = static_cast<BlockFormat>(trial % 4);
    const size_t count = random() % 1100, offset = random() % 9;
    const Floats values = wild_floats(count, random), before = wild_floats(count, random);
    const auto stores = random() % 2 ? pdc::Stores::kCached : pdc::Stores::kStreamed;
    const auto outcome = [&](const pdc::BlockKernels& kernels) {
      std::string wire(kernels.bytes(count), 1), plain = wire;
      Floats all(offset + 3 * count, 1);
      float *after = all.data() + offset, *decoded = after + count;
      kernels.encode(values.data(), {}, plain.data(), count, stores);
      kernels.encode(values.data(), {before.data(), after}, wire.data(), count, stores);
      CHECK(kernels.decode(wire.data(), decoded, count, stores));
      kernels.add(wire.data(), 0.3f, decoded + count, count);
      for (size_t i = 0; i < count; ++i) CHECK(after[i] == values[i] + before[i] - decoded[i]);
      return std::pair(wire + plain, all);
    };
    const auto fast = outcome(pdc::block_kernels(format));
    const auto portable = outcome(pdc::portable_block_kernels(format));
    CHECK(fast.first == portable.first && have_same_bits(fast.second, portable.second));
  }
}

TEST(no_block_kernel_makes_a_fault_finite) {
  for (int format = 0; format < 4; ++format) {
    for (const auto kernels_of : {pdc::block_kernels, pdc::portable_block_kernels}) {
      const pdc::BlockKernels& kernels = kernels_of(static_cast<pdc::BlockFormat>(format));
      for (const float fault : {INFINITY, -INFINITY, NAN, pdc::bit_cast<float>(0xffffffffu)}) {
        for (const size_t at : {0, 255, 299}) {
          Floats values(300, 1);
          values[at] = fault;
          std::string wire(kernels.bytes(300), 0);
          kernels.encode(values.data(), {}, wire.data(), 300, pdc::Stores::kCached);
          const bool finite = kernels.decode(wire.data(), values.data(), 300, pdc::Stores::kCached);
          CHECK(!std::isfinite(values[at]));
          CHECK(finite == (static_cast<pdc::BlockFormat>(format) == pdc::BlockFormat::kBf16));
        }
      }
    }
  }
}

TEST(the_kernels_of_top_k_and_power_sgd_agree_with_the_portable_ones) {
  std::mt19937 random(8);
  for (int trial = 0; trial < 60; ++trial) {
    const pdc::Factoring shape{1 + random() % 20, 1 + random() % 40, 1 + random() % 7};
    const size_t count = shape.rows * shape.columns;
    const Floats values = normal_floats(count, random), before = normal_floats(2 * count, random);
    const Floats start = normal_floats(shape.rank * shape.columns, random);
    const auto factored = [&](const pdc::FactorKernels& kernels) {
      Floats after(count), left(shape.rank * shape.rows), right = start, product(count, 1);
      kernels.find_left(shape, values.data(), {before.data(), after.data()}, start.data(),
                        left.data());
      kernels.find_right(shape, after.data(), left.data(), right.data());
      kernels.multiply(shape, left.data(), right.data(), product.data());
      kernels.subtract(shape, left.data(), right.data(), after.data());
      return std::tuple(after, left, right, product);
    };
    CHECK(factored(pdc::factor_kernels()) == factored(pdc::portable_factor_kernels()));

    const auto accumulated = [&](bool is_portable) {
      Floats after(2 * count);
      const pdc::Residual state{before.data(), after.data()};
      const pdc::Accumulation sum{values.data(), state,
                                  trial % 2 ? state.from(count) : pdc::Residual(), 0.9f};
      std::vector<uint32_t> large;
      is_portable ? pdc::accumulate_portable(sum, 0, count, pdc::magnitude_bits(1), large)
                  : pdc::accumulate(sum, count, pdc::magnitude_bits(1), large);
      return std::pair(after, large);
    };
    CHECK(accumulated(false) == accumulated(true));
  }
}

TEST(results_and_residuals_add_up_to_the_true_means) {
  in_every_team([](pdc::HostGroup& host, const Layout& layout) {
    std::mt19937 shared(9), own(host.replica());
    for (int trial = 0; trial < 12; ++trial) {
      const auto& [codec, setting] = kWithResidual[trial % 4];
      const pdc::Shape shape{5 + shared() % 40, 5 + shared() % 40};
      Compressing compressing(host, layout, codec, setting, {shape});
      std::vector<double> balance(shape.count());
      Floats mean;
      for (int step = 0; step < 4; ++step) {
        const Floats values = normal_floats(shape.count(), own);
        mean = compressing.step({values})[0];
        for (size_t i = 0; i < mean.size(); ++i)
          balance[i] += (mean[i] - values[i]) / host.replicas();
      }
      const auto owed = owed_by(host, layout, compressing.state(), shape.count(), setting == 0);
      for (size_t i = 0; i < owed.size(); ++i) balance[i] += owed[i];
      host.run({Call::Kind::kAllReduce, DType::kFloat64, -1, -1, pdc::Op::kSum},
               pdc::buffer_over({over(balance, DType::kFloat64)}));
      for (const double each : balance) CHECK(std::abs(each) < 1e-5);

      Floats first = mean;
      host.run({Call::Kind::kBroadcast, DType::kByte, 0},
               pdc::buffer_over({over(first, DType::kFloat32)}));
      CHECK(have_same_bits(first, mean));
    }
  });
}

TEST(a_fault_in_a_later_bucket_reaches_all_and_leaves_every_residual) {
  in_every_team([](pdc::HostGroup& host, const Layout& layout) {
    std::mt19937 own(host.replica());
    for (const auto& [codec, setting] : kWithResidual) {
      Compressing compressing(host, layout, codec, setting, {{20, 30}, {30, 31}, {9, 1}});
      for (const size_t bucket : {1, 2}) {
        const auto gradients = [&] {
          return std::vector{normal_floats(600, own), normal_floats(930, own),
                             normal_floats(9, own)};
        };
        compressing.step(gradients());
        const Floats before = compressing.state();
        std::vector<Floats> faulty = gradients();
        if (host.replica() == host.replicas() - 1) faulty[bucket][7] = bucket == 1 ? INFINITY : NAN;
        const std::vector<Floats> means = compressing.step(faulty);
        CHECK(pdc::are_finite(means[0].data(), 600) && std::isnan(means[bucket].back()));
        CHECK(have_same_bits(before, compressing.state()));
      }
    }
  });
}

TEST(top_k_is_exact_among_ties_and_where_the_sample_misleads) {
  const Layout alone{{0}, 1};
  const auto errors = on_every_replica(alone, [&](pdc::HostGroup& host) {
    std::mt19937 random(10);
    for (int trial = 0; trial < 40; ++trial) {
      const pdc::Shape shape{2 + random() % 90, 2 + random() % 90};
      const size_t wanted = 1 + random() % (shape.count() / (trial % 2 ? 1 : 4));
      Floats values = wild_floats(shape.count(), random);
      for (size_t i = 0; i < values.size(); ++i) {
        if (trial % 4 == 0) values[i] = 1;
        if (trial % 4 == 1 && random() % 8 != 0) values[i] = 0;
      }
      // Just the places that are sampled are large.
      for (size_t i = 0; trial % 4 == 2 && i < values.size() / 16; ++i) {
        values[pdc::mix(values.size(), i) % values.size()] = 0x1p80f * (1 + i);
      }
      std::vector<size_t> order(values.size());
      std::iota(order.begin(), order.end(), 0);
      std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) {
        return std::abs(values[a]) > std::abs(values[b]);
      });
      Floats expected(values.size());
      for (size_t i = 0; i < wanted; ++i) expected[order[i]] = values[order[i]];
      Compressing compressing(host, alone, "topk", 1.0 * wanted / shape.count(), {shape});
      CHECK(compressing.step({values})[0] == expected);
    }
  });
  CHECK(errors[0].empty());
}

TEST(power_sgd_outlives_zeros_and_finds_columns_that_its_factor_had_lost) {
  const Layout alone{{0}, 1};
  const auto errors = on_every_replica(alone, [&](pdc::HostGroup& host) {
    const auto in_column = [](size_t column, float scale) {
      Floats matrix(100);
      for (size_t row = 0; row < 10; ++row) matrix[10 * row + column] = scale * (1.0f + row);
      return matrix;
    };
    for (const float scale : {1e-25f, 1.0f, 1e25f}) {
      Compressing compressing(host, alone, "powersgd", 1, {{10, 10}});
      CHECK(compressing.step({Floats(100)})[0] == Floats(100));
      CHECK(std::abs(compressing.step({in_column(2, scale)})[0][92] / scale - 10) < 1e-4);
      const Floats warm = compressing.state();
      CHECK(std::abs(warm[112 + 2]) == 1);
      float sent = compressing.step({in_column(5, scale)})[0][95];
      for (int step = 0; step < 3; ++step) sent += compressing.step({Floats(100)})[0][95];
      CHECK(std::abs(sent / scale - 10) < 1e-3);
    }
  });
  CHECK(errors[0].empty());
}

TEST(ranks_that_pack_different_sizes_all_fail_while_encoding_goes_on) {
  for (const Layout& layout : kTeamLayouts) {
    for (const auto& each : kWithResidual) {
      const auto errors = on_every_replica(layout, [&](pdc::HostGroup& host) {
        const pdc::Shape shape{host.replica() + 1 == host.replicas() ? 200u : 20u, 300};
        Compressing(host, layout, each.first, each.second, {shape})
            .step({Floats(shape.count(), 1)});
      });
      for (const std::string& error : errors) CHECK(contains(error, "compressed_all_reduce"));
    }
  }
}
