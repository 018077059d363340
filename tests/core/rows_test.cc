#include <random>

#include "core/kernels/digest.h"
#include "core/replica/fused_update.h"
#include "programs.h"

TEST(a_digest_shows_every_changed_bit_and_the_kernel_takes_the_same) {
  for (const size_t count : {1, 15, 16, 17, 100}) {
    std::vector<float> values(count, 1), gradient(count, 2);
    const auto digest = [&] {
      pdc::Digest whole;
      whole.add(reinterpret_cast<char*>(values.data()), count * sizeof(float));
      return whole.value();
    };
    const uint64_t before = digest();
    auto* const bytes = reinterpret_cast<unsigned char*>(values.data());
    for (size_t bit = 0; bit < 32 * count; ++bit) {
      bytes[bit / 8] ^= 1 << bit % 8;
      CHECK(digest() != before);
      bytes[bit / 8] ^= 1 << bit % 8;
    }
    pdc::Digests taken;
    pdc::descend({pdc::Descent::Kind::kSgd, 1, 0, 0, 0, 0, 0, 1, 0.25},
                 {DType::kFloat32, over(gradient, DType::kFloat32).data,
                  over(values, DType::kFloat32).data, nullptr, nullptr, nullptr},
                 count, taken);
    CHECK(values == std::vector<float>(count, 0.5));
    CHECK(taken.before.value() == before && taken.after.value() == digest());
  }
}

TEST(a_table_that_is_updated_while_its_rows_travel_gets_their_mean) {
  constexpr size_t kRows = 700'001, kWidth = 3;  // in two parts
  const auto train = [&](pdc::HostGroup& host) {
    const Fields table{{"bucket", 0}, {"position", 1}, {"rows", kRows}};
    Program program(host, Fields{{"tables", pdc::Spec::List{table}}} | with_buckets({2}));
    std::vector<float> weights(kRows * kWidth), expected(kRows * kWidth), bias(5), rate{-1};
    for (int step = 0; step < 2; ++step) {
      std::vector<float> gradient(kRows * kWidth),
          of_bias(5, host.replicas() * (host.replica() == 0));
      std::vector<int64_t> own;
      for (int replica = 0; replica < host.replicas(); ++replica) {
        std::mt19937 random(10 * step + replica);
        std::set<int64_t> ids{0, kRows - 1};
        for (int i = 0; i < 50 * replica; ++i) ids.insert(random() % kRows);
        for (const int64_t id : ids) {
          expected[id * kWidth + step] += replica + 1;
          if (replica != host.replica()) continue;
          gradient[id * kWidth + step] = host.replicas() * (replica + 1);
          own.push_back(id);
        }
      }
      const auto floats = [](auto&... each) { return Tensors{over(each, DType::kFloat32)...}; };
      program.begin_step();
      program.run("note_rows", {over(own, DType::kInt64)});
      program.start(0, floats(of_bias, gradient));
      program.run("all_reduce_wait_lazily", {});
      pdc::update_fused({{"bias", "table"},
                         std::vector<float>(12),
                         {0, -1, 0, 1, 4, -1, -1, 0, -1, 2, 3, 4, -1, -1}},
                        floats(bias, of_bias, weights, gradient, rate), &program.replica);
      program.end_step();
    }
    const auto is_near = [](float left, float right) { return std::abs(left - right) < 1e-5; };
    CHECK(std::equal(weights.begin(), weights.end(), expected.begin(), is_near));
    CHECK(is_near(bias[4], 2));
  };
  for (const Layout& layout : {Layout{{0, 0}, 1}, Layout{{0, 1, 1}, 1}}) {
    for (const std::string& error : on_every_replica(layout, train)) CHECK(error.empty());
  }
}
