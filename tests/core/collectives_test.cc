#include <cmath>
#include <random>

#include "ranks.h"

using namespace pdc;

namespace {

const std::vector<std::vector<int>> kLayouts = {
    {0},       {0, 0},          {0, 0, 0},    {0, 0, 0, 0, 0, 0, 0}, {0, 1},
    {0, 1, 2}, {0, 1, 2, 3, 4}, {0, 0, 1, 1}, {0, 1, 1, 2, 1, 0, 1}};
const std::vector<size_t> kCounts = {0, 1, 7, 63, 64, 65, 97, 1023, 1024, 1025, 4099};

// The same values in several allocations, cut differently on each rank.
template <typename T>
struct Scattered {
  Scattered(size_t count, int rank, const std::function<double(size_t)>& value) {
    std::mt19937 random(count + rank);
    for (size_t at = 0; at < count;) {
      auto& part = parts.emplace_back(std::min<size_t>(count - at, random() % 300));
      for (T& each : part) each = static_cast<T>(static_cast<Wide<T>>(value(at++)));
      buffer.append(part.data(), part.size() * sizeof(T));
    }
  }
  std::vector<double> values() const {
    std::vector<double> all;
    for (const auto& part : parts) {
      for (T each : part) all.push_back(static_cast<Wide<T>>(each));
    }
    return all;
  }

  std::deque<std::vector<T>> parts;
  Buffer buffer;
};

// Whole numbers that every dtype holds exactly.
double sample(int rank, size_t index) {
  return static_cast<int>((index * 7 + rank * 31) % 201) - 100;
}

void check_means(DType dtype, double tolerance) {
  for (const auto& layout : kLayouts) {
    std::vector<std::vector<double>> results(layout.size());
    Ranks(layout).succeed([&](int rank, Communicator& communicator) {
      with_float_type(dtype, [&](auto type) {
        for (size_t count : kCounts) {
          Scattered<decltype(type)> data(count, rank, [&](size_t i) { return sample(rank, i); });
          communicator.run(mean_of(dtype), data.buffer);
          size_t index = 0;
          for (double found : data.values()) {
            double sum = 0;
            for (size_t peer = 0; peer < layout.size(); ++peer) sum += sample(peer, index);
            CHECK(std::abs(found - sum / layout.size()) <= 100 * tolerance);
            results[rank].push_back(found);
            ++index;
          }
        }
      });
    });
    for (const auto& result : results) CHECK(result == results[0]);
  }
}

}  // namespace

TEST(every_rank_gets_the_same_mean) {
  check_means(DType::kFloat64, 0x1p-51);
  check_means(DType::kFloat32, 0x1p-22);
  check_means(DType::kFloat16, 0x1p-10);
  check_means(DType::kBFloat16, 0x1p-7);
}

TEST(every_rank_gets_the_roots_data) {
  for (const auto& layout : kLayouts) {
    Ranks(layout).succeed([&](int rank, Communicator& communicator) {
      for (int root = 0; root < static_cast<int>(layout.size()); ++root) {
        for (size_t count : kCounts) {
          Scattered<float> data(count, rank, [&](size_t i) { return sample(rank, i); });
          communicator.run({Call::Kind::kBroadcast, DType::kByte, root}, data.buffer);
          const Scattered<float> expected(count, 0, [&](size_t i) { return sample(root, i); });
          CHECK(data.values() == expected.values());
        }
      }
    });
  }
}

TEST(large_half_floats_do_not_overflow_on_the_way) {
  for (const auto& layout : kLayouts) {
    Ranks(layout).succeed([&](int rank, Communicator& communicator) {
      Scattered<Float16> data(40, rank, [](size_t) { return 40000; });
      communicator.run(mean_of(DType::kFloat16), data.buffer);
      for (double found : data.values()) CHECK(std::abs(found - 40000) <= 64);
    });
  }
}

TEST(started_collectives_finish_while_the_caller_is_away) {
  for (const auto& layout : {std::vector{0, 0}, {0, 1}, {0, 0, 1, 1}}) {
    std::promise<void> others_finished;
    Ranks(layout).succeed([&](int rank, Communicator& communicator) {
      std::vector<std::vector<float>> buckets(20, std::vector<float>(500, 2.0f * (rank % 2)));
      Communicator::Ticket last = 0;
      for (auto& bucket : buckets) {
        last = communicator.start(mean_of(DType::kFloat32), Buffer(bucket.data(), 2000), nullptr,
                                  Communicator::Waiting::kLater);
      }
      if (rank == 0) others_finished.get_future().wait();
      communicator.wait(last);
      if (rank == 1) others_finished.set_value();
      for (const auto& bucket : buckets) CHECK(bucket == std::vector<float>(500, 1));
    });
  }
}

TEST(a_host_sends_its_data_across_only_once) {
  Ranks ranks({0, 0, 0, 1, 1, 1});
  ranks.succeed([](int, Communicator& communicator) {
    std::vector<float> data(1000);
    communicator.run(mean_of(DType::kFloat32), Buffer(data.data(), 4000));
  });
  CHECK(ranks.network.bytes_sent == 2 * (4000 + kOpeningBytes));
}

TEST(large_parts_are_right_whether_they_are_pulled_or_boxed_and_also_in_place) {
  Ranks({0, 0, 0}).succeed([](int rank, Communicator& communicator) {
    constexpr size_t kPart = 5000;
    for (int turn = 0; turn < 24; ++turn) {
      std::vector<char> own(3 * kPart), apart(own), spread(kPart, turn + rank);
      for (size_t at = 0; at < own.size(); ++at) own[at] = turn + 3 * rank + at / kPart;
      std::vector<char>& got = turn % 3 == 0 && rank == 1 ? own : apart;
      Routes routes(3, kPart);
      for (int peer = 0; peer < 3; ++peer) {
        routes.to[peer] = {&own[peer * kPart], kPart};
        routes.from[peer] = {&got[peer * kPart], kPart};
      }
      const Call call{Call::Kind::kAllToAll}, broadcast{Call::Kind::kBroadcast, DType::kByte, 2};
      const auto work = [&](Hierarchy& ranks) { ranks.exchange(call, routes); };
      communicator.wait(communicator.start(call, work, Communicator::Waiting::kSoon));
      communicator.run(broadcast, Buffer(spread.data(), kPart));
      for (size_t at = 0; at < got.size(); ++at)
        CHECK(got[at] == char(turn + 3 * (at / kPart) + rank));
      CHECK(spread == std::vector<char>(kPart, turn + 2));
    }
  });
}

TEST(the_faster_way_stays_after_its_trials) {
  for (const double pulled : {0.5, 2.0}) {
    PullTrials trials;
    while (!trials.is_over())
      trials.note(trials.pulls() ? pulled : 1, PullTrials::Times(trials.times()));
    CHECK(trials.pulls() == (pulled < 1));
  }
}
