// Collectives among many hosts, in every way that they can take.
#include <cmath>
#include <numeric>
#include <random>

#include "simulated_network.h"
#include "teams.h"

namespace {

std::vector<int> apart(int hosts) {
  std::vector<int> all(hosts);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

std::vector<int> counts_of_hosts() {
  return is_full_test() ? std::vector{2, 3, 4, 5, 6, 7, 8, 9, 16, 23} : std::vector{3, 4, 6, 8};
}

std::vector<float> noise(int rank, size_t count) {
  std::mt19937 random(rank);
  std::vector<float> values(count);
  for (float& each : values) each = std::normal_distribution<float>()(random);
  return values;
}

float tree_sum(const std::vector<std::vector<float>>& all, size_t at, size_t first, size_t width) {
  if (width == 1) return all[first][at];
  const float low = tree_sum(all, at, first, width / 2);
  const size_t middle = first + width / 2;
  return middle < all.size() ? low + tree_sum(all, at, middle, width / 2) : low;
}

// Whatever the size of the calls that carry them, values must come out in the same bits.
template <typename T>
std::vector<T> reduced_in_any_calls(pdc::Communicator& communicator, const std::vector<T>& own,
                                    const Call& call, std::optional<double> weight = {}) {
  std::vector<T> first;
  for (const size_t count : {own.size(), size_t{257}, size_t{100}, size_t{33}, size_t{2}}) {
    std::vector<T> values = own;
    const size_t end = std::min(values.size(), 3 * count);
    for (size_t at = 0; at < end; at += count) {
      const size_t length = std::min(count, end - at), cut = length / 3;
      pdc::Buffer buffer(&values[at], cut * sizeof(T));
      buffer.append(&values[at + cut], (length - cut) * sizeof(T));
      buffer.weight = weight;
      communicator.run(call, buffer);
    }
    if (first.empty()) first = values;
    CHECK(std::memcmp(first.data(), values.data(), end * sizeof(T)) == 0);
  }
  return first;
}

}  // namespace

TEST(every_value_is_added_up_by_one_tree_whatever_the_size) {
  constexpr size_t kCount = 1500;
  for (const int hosts : counts_of_hosts()) {
    std::vector<std::vector<float>> all;
    for (int rank = 0; rank < hosts; ++rank) all.push_back(noise(rank, kCount));
    const auto weight_of = [](int rank) { return rank == 1 ? pdc::kNoData : 1.0 + rank % 3; };
    Ranks(apart(hosts)).succeed([&](int rank, pdc::Communicator& communicator) {
      const Call sum{Call::Kind::kAllReduce, DType::kFloat32, -1, -1, pdc::Op::kSum};
      const Call mean = mean_of(DType::kFloat32);
      const auto sums = reduced_in_any_calls(communicator, all[rank], sum);
      CHECK(reduced_in_any_calls(communicator, all[rank], mean, 7) ==
            reduced_in_any_calls(communicator, all[rank], mean));
      const auto own = rank == 1 ? std::vector<float>(kCount, NAN) : all[rank];
      const auto weighted = reduced_in_any_calls(communicator, own, mean, weight_of(rank));
      const auto halves =
          reduced_in_any_calls(communicator, std::vector<pdc::BFloat16>(own.begin(), own.end()),
                               mean_of(DType::kBFloat16), weight_of(rank));
      for (size_t at = 0; at < kCount; ++at) {
        CHECK(sums[at] == tree_sum(all, at, 0, 32));
        double total = 0, weights = 0;
        for (int each = 0; each < hosts; ++each)
          total += weight_of(each) * all[each][at], weights += weight_of(each);
        CHECK(std::abs(weighted[at] - total / weights) < 2e-6);
        CHECK(std::abs(float(halves[at]) - total / weights) < 3e-2);
      }
    });
  }
}

TEST(parts_reach_their_hosts_at_every_size) {
  for (const int hosts : counts_of_hosts()) {
    Ranks(apart(hosts)).succeed([&](int rank, pdc::Communicator& communicator) {
      const auto value = [](int from, int to, size_t at) {
        return int(from * 1000 + to + at * 100'000);
      };
      const auto span = [](std::vector<int>& of) {
        return pdc::Span{over(of, DType::kInt32).data, 4 * of.size()};
      };
      for (const size_t count : {0, 1, 9, 40, 1300}) {
        std::vector<int> own(count * hosts), got(own), all(own), sums(count), spread(count);
        for (size_t at = 0; at < own.size(); ++at) own[at] = value(rank, at / count, at % count);
        const int root = count % hosts;
        const Call call{Call::Kind::kAllToAll, DType::kInt32, -1, -1, pdc::Op::kSum, 0, count};
        const auto work = [&](pdc::Hierarchy& ranks) {
          pdc::Routes routes(hosts, 4 * count);
          for (int peer = 0; peer < hosts; ++peer) {
            routes.to[peer] = span(own).part(peer, hosts);
            routes.from[peer] = span(got).part(peer, hosts);
          }
          ranks.exchange(call, routes);
          ranks.all_gather(call, routes.to[0], span(all));
          ranks.reduce_scatter(call, span(own), span(sums));
        };
        communicator.wait(communicator.start(call, work, pdc::Communicator::Waiting::kSoon));
        if (rank == root) std::copy_n(own.begin(), count, spread.begin());
        communicator.run({Call::Kind::kBroadcast, DType::kByte, root},
                         pdc::Buffer(spread.data(), 4 * count));
        for (size_t at = 0; at < count; ++at) {
          for (int peer = 0; peer < hosts; ++peer) {
            CHECK(got[peer * count + at] == value(peer, rank, at) &&
                  all[peer * count + at] == value(peer, 0, at));
            sums[at] -= value(peer, rank, at);
          }
          CHECK(sums[at] == 0 && spread[at] == value(root, 0, at));
        }
      }
    });
  }
}

TEST(a_small_collective_takes_few_messages_and_connections) {
  for (const auto& [hosts, levels, peers] : {std::tuple{16, 4, 7}, {11, 4, 8}}) {
    Ranks ranks(apart(hosts));
    ranks.succeed([](int, pdc::Communicator& communicator) {
      float value = 1;
      communicator.run(mean_of(DType::kFloat32), pdc::Buffer(&value, sizeof value));
    });
    CHECK(ranks.network.messages == size_t(hosts * levels));
    CHECK(ranks.network.connections == size_t(hosts * peers));
  }
}

TEST(among_many_hosts_the_one_in_another_call_is_named_and_none_goes_on) {
  for (const int hosts : {7, 8}) {
    for (const Call odd :
         {mean_of(DType::kFloat32), Call{Call::Kind::kBroadcast, DType::kByte, 0}}) {
      for (const size_t count : {4, 5000}) {
        const auto errors = Ranks(apart(hosts)).run([&](int rank, pdc::Communicator& communicator) {
          std::vector<float> values(rank == 5 ? 5004 - count : count);
          communicator.run(rank == 5 ? odd : mean_of(DType::kFloat32),
                           pdc::Buffer(values.data(), 4 * values.size()));
        });
        for (const std::string& error : errors) CHECK(contains(error, "rank 5 is in"));
      }
    }
  }
}

TEST(an_allreduce_is_right_on_very_many_simulated_hosts) {
  for (const int hosts : is_full_test() ? std::vector{1000, 1024} : std::vector{23, 32}) {
    SimulatedNetwork(hosts, 50e-6, 1.25e9).run([&](pdc::Hierarchy& ranks) {
      std::vector<float> values(16 << 10);
      for (size_t at = 0; at < values.size(); ++at) values[at] = at + ranks.rank() % 7;
      ranks.run({Call::Kind::kAllReduce, DType::kFloat32, -1, -1, pdc::Op::kSum},
                pdc::Buffer(values.data(), 64 << 10));
      int rest = 0;
      for (int host = 0; host < hosts; ++host) rest += host % 7;
      // Sums up to 2^24 are exact.
      for (size_t at = 0; at < 16'000; ++at) CHECK(values[at] == hosts * at + rest);
      CHECK(std::abs(values.back() - (hosts * (values.size() - 1.0) + rest)) <= 4);
    });
  }
}
