#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <numeric>
#include <random>

#include "core/algorithms/sharded_optimizer/shard.h"
#include "core/kernels/descent.h"
#include "core/swap/relay.h"
#include "core/swap/swap_file.h"
#include "ranks.h"

using namespace pdc;

namespace {

std::string swap_folder() { return std::filesystem::temp_directory_path(); }

template <typename Body>
std::string error_of(Body body) {
  try {
    body();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "";
}

// The descriptor that the next file gets.
int next_descriptor() {
  const int next = dup(0);
  close(next);
  return next;
}

}  // namespace

TEST(shards_of_any_size_get_their_mean_and_are_handed_out) {
  const std::vector<std::vector<int>> layouts = {
      {0}, {0, 0}, {0, 0, 0}, {0, 1}, {0, 1, 2}, {0, 0, 1, 1}, {0, 1, 1, 2, 1, 0, 1}};
  for (const auto& layout : layouts) {
    Ranks(layout).succeed([&](int rank, Communicator& communicator) {
      std::mt19937 random(layout.size());
      for (int trial = 0; trial < 12; ++trial) {
        // Each shard lies in two places.
        std::vector<std::vector<double>> parts;
        std::vector<Buffer> shards(layout.size());
        for (size_t part = 0; part < 2 * layout.size(); ++part) {
          auto& values = parts.emplace_back(trial == 0 || random() % 3 == 0 ? 0 : random() % 400);
          std::iota(values.begin(), values.end(), 1000.0 * part + 2 * rank);
          shards[part / 2].append(values.data(), values.size() * sizeof(double));
        }
        const Call call = mean_of(DType::kFloat64);
        const auto run = [&](auto half) {
          const auto work = [&](Hierarchy& ranks) { (ranks.*half)(call, shards); };
          communicator.wait(communicator.start(call, work, Communicator::Waiting::kSoon));
        };
        run(&Hierarchy::reduce_shards);
        for (size_t part = 0; part < parts.size(); ++part) {
          for (double& value : parts[part])
            value = static_cast<int>(part / 2) == rank ? -value : NAN;
        }
        run(&Hierarchy::gather_shards);
        for (size_t part = 0; part < parts.size(); ++part) {
          for (size_t i = 0; i < parts[part].size(); ++i) {
            CHECK(std::abs(parts[part][i] + 1000.0 * part + i + layout.size() - 1) < 1e-9);
          }
        }
      }
    });
  }
}

TEST(the_two_halves_send_what_one_allreduce_does) {
  Ranks ranks({0, 0, 1, 1});
  ranks.succeed([](int, Communicator& communicator) {
    std::vector<float> data(1000);
    std::vector<Buffer> shards;
    for (size_t rank = 0; rank < 4; ++rank) shards.emplace_back(&data[250 * rank], 1000);
    const Call call = mean_of(DType::kFloat32);
    const auto work = [&](Hierarchy& all) {
      all.reduce_shards(call, shards);
      all.gather_shards(call, shards);
    };
    communicator.wait(communicator.start(call, work, Communicator::Waiting::kSoon));
  });
  CHECK(ranks.network.bytes_sent == 2 * (4000 + 2 * kOpeningBytes));
}

TEST(the_chosen_descent_gives_the_bits_of_the_portable_one) {
  std::mt19937 random(2);
  std::normal_distribution<float> normal;
  for (DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    with_float_type(dtype, [&](auto type) {
      using T = decltype(type);
      struct Values {
        std::vector<T> gradient, parameter;
        std::vector<Wide<T>> first, second, master;

        // Off any vector boundary.
        DescentValues from_second(DType dtype) {
          const auto at = [](auto& values) { return reinterpret_cast<char*>(values.data() + 1); };
          return {dtype, at(gradient), at(parameter), at(first), at(second), at(master)};
        }
      };
      const auto are_same = [](const auto& left, const auto& right) {
        return std::memcmp(left.data(), right.data(), left.size() * sizeof left[0]) == 0;
      };
      for (int trial = 0; trial < 64; ++trial) {
        const size_t count = random() % 200;
        Values fast;
        for (size_t i = 0; i <= count; ++i) {
          fast.gradient.push_back(T(normal(random) * (i % 7 ? 1 : 1e-30f)));
          fast.first.push_back(normal(random));
          fast.second.push_back(i % 7 ? std::abs(normal(random)) : 0);
          fast.master.push_back(i % 5 ? normal(random) : 0);
          fast.parameter.push_back(T(i % 3 ? fast.master.back() : normal(random)));
        }
        Values portable = fast;
        const double l1 = trial & 4 ? 0.01 : 0, l2 = trial & 8 ? 0.1 : 0;
        const Descent descent{Descent::Kind(trial % 4), 0.7, l1, l2, 0.9, 0.99, 1e-3, 0.98, 0.1};
        descend(descent, fast.from_second(dtype), count);
        descend_portable(descent, portable.from_second(dtype), 0, count);
        CHECK(are_same(fast.parameter, portable.parameter) && are_same(fast.first, portable.first));
        CHECK(are_same(fast.second, portable.second) && are_same(fast.master, portable.master));
      }
    });
  }
}

TEST(a_relay_keeps_its_order_and_stops_at_a_failure_in_any_stage) {
  for (int failing = -1; failing < 3; ++failing) {
    std::vector<int> stages(50);
    size_t next = 0;
    const auto stage = [&](int number) {
      return [&, number](size_t item) {
        CHECK(stages[item]++ == number && (number != 1 || item == next++));
        if (number == failing && item == 20) throw std::runtime_error("no");
      };
    };
    const std::string error = error_of([&] { relay(50, 4, stage(0), stage(1), stage(2)); });
    CHECK(error == (failing < 0 ? "" : "no") && stages.back() == (failing < 0 ? 3 : 0));
  }
}

TEST(a_swap_file_finds_a_flipped_bit_and_a_lost_end) {
  SwapFile swap(swap_folder());
  std::vector<size_t> chunks{swap.add(5000), swap.add(SwapFile::kChunkBytes)};
  while (chunks.size() < 3 * SwapFile::kBuffers) chunks.push_back(swap.add(1));
  const std::string path = text("/proc/", getpid(), "/fd/", next_descriptor());
  swap.open();
  const auto count = [&](char expected) {
    swap.pass(chunks, SwapFile::Access::kUpdate, [&](size_t at, char* data) {
      CHECK(data[0]++ == expected && std::exchange(data[1], at) == (expected ? char(at) : 0));
    });
  };
  count(0);
  count(1);
  std::FILE* const file = std::fopen(path.c_str(), "r+");
  std::fseek(file, 1 << 20, SEEK_SET);
  std::fputc(4, file);
  std::fclose(file);
  const auto read = [&] { swap.pass(chunks, SwapFile::Access::kRead, [](size_t, char*) {}); };
  CHECK(contains(error_of(read), path + ") is damaged"));
  swap.set_to_zeros(chunks);
  count(0);
  std::filesystem::resize_file(path, 8192);
  CHECK(contains(error_of(read), path + ") is truncated"));
}

TEST(a_shard_gives_back_what_it_was_given_in_memory_and_swapped) {
  const std::vector<Shard::Parameter> parameters{{DType::kFloat32, 9, 2, 7, {"a", "b", "c"}},
                                                 {DType::kFloat32, 50, 0, 0, {"d"}},
                                                 {DType::kFloat32, 600'000, 0, 599'001, {"e", "f"}},
                                                 {DType::kFloat32, 5, 0, 5, {}}};
  for (const auto& swap :
       {std::shared_ptr<SwapFile>(), std::make_shared<SwapFile>(swap_folder())}) {
    Shard shard(parameters, 0, 2, swap);
    if (swap) swap->open();
    shard.set_to_zeros();
    std::vector<Tensor> whole;
    std::vector<Shard::Piece> found;
    for (size_t variable = 0; variable < 6; ++variable) {
      const Shard::Parameter& its = shard.parameter_of(variable);
      float* const values =
          whole.emplace_back(new_tensor(4 * its.whole, its.dtype)).values<float>();
      std::iota(values, values + its.whole, 1e6f * variable);
      found.push_back({variable, its.first, new_tensor(4 * its.count, its.dtype)});
    }
    CHECK(shard.examine(whole).fault.empty());
    shard.adopt(whole, 1);
    size_t visited = 0;
    shard.update(2, [&](const Shard::Stretch& stretch) {
      visited += stretch.count;
      for (size_t at = 0; at < parameters[stretch.parameter].variables.size(); ++at) {
        for (size_t i = 0; i < stretch.count; ++i)
          ++reinterpret_cast<float*>(stretch.values[at])[i];
      }
    });
    CHECK(visited == 7 + 599'001 + 5);
    shard.read(found);
    for (const auto& [variable, first, values] : found) {
      for (size_t i = 0; i < values.count(); ++i) {
        CHECK(values.values<float>()[i] == 1e6f * variable + first + i + 1);
      }
    }
  }
}
