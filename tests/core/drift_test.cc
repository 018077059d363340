#include "core/kernels/checksum.h"
#include "programs.h"

namespace {

// One weight, which each step moves by the mean of gradients of one.
struct Descender : Program {
  Descender(const pdc::HostGroup& host, int accumulate_steps)
      : Program(host, Fields{{"accumulate_steps", accumulate_steps}} | with_buckets({1, 1}) |
                          watching({"weight"}, 1)) {}

  void step() {
    const std::vector<pdc::Tensor> watched{over(weight, DType::kFloat32)};
    std::vector<float> gradients[2] = {std::vector<float>(9000, 1), std::vector<float>(3, 1)};
    begin_step(watched);
    for (int bucket : {0, 1}) start(bucket, {over(gradients[bucket], DType::kFloat32)});
    for (int bucket : {0, 1}) wait(bucket);
    for (float& value : weight) value += replica.algorithm().update_is_due(true) * gradients[0][0];
    if (rounds_up) weight[0] = std::nextafter(weight[0], INFINITY);
    end_step(watched);
  }

  std::string failure_of_update() {
    try {
      do step();
      while (!replica.algorithm().update_is_due(true));
    } catch (const pdc::CommunicationError& error) {
      return error.what();
    }
    return "";
  }

  std::vector<float> weight = std::vector<float>(1000, 1);
  bool rounds_up = false;
};

}  // namespace

TEST(a_changed_tensor_stops_the_next_update_on_every_replica_until_it_is_broadcast) {
  for (const int runs : {1, 2}) {
    in_every_team([&](pdc::HostGroup& host) {
      Descender own(host, runs);
      for (int update = 0; update < 5; ++update) CHECK(own.failure_of_update().empty());
      if (host.replica() == host.replicas() - 1) std::fill(own.weight.begin(), own.weight.end(), 0);
      const std::vector<float> before = own.weight;
      for (int attempt = 0; attempt < 2; ++attempt) {
        CHECK(contains(own.failure_of_update(), pdc::text("before step ", 6 * runs, ", `weight`")));
      }
      CHECK(own.weight == before);
      own.run("broadcast", {over(own.weight, DType::kFloat32)}, 0);
      // Runs that came before the error are left out.
      CHECK(own.failure_of_update().empty());
      CHECK(own.weight == std::vector<float>(1000, 7));
    });
  }
}

TEST(a_replica_that_always_rounds_differently_is_mended_and_a_change_still_shows) {
  in_every_team([&](pdc::HostGroup& host) {
    Descender own(host, 1);
    own.rounds_up = host.replica() == host.replicas() - 1;
    for (int update = 0; update < 20; ++update) CHECK(own.failure_of_update().empty());
    // No full check has run since update 16.
    CHECK((own.weight[0] != own.weight[1]) == own.rounds_up && own.weight[1] == 21);
    if (own.rounds_up) CHECK(own.weight[0] > std::nextafter(21.0f, INFINITY));
    if (host.replica() == 0) own.weight.back() = 0;
    CHECK(contains(own.failure_of_update(), "before step 21"));
  });
}

TEST(a_checksum_shows_every_changed_byte_and_two_values_that_trade_places) {
  for (const size_t bytes : {1, 7, 8, 63, 64, 65, 203}) {
    std::string data(bytes, 'a');
    const uint64_t before = pdc::checksum(data.data(), bytes);
    for (char& byte : data) {
      byte = 'b';
      CHECK(pdc::checksum(data.data(), bytes) != before);
      CHECK(pdc::sampled_checksum(data.data(), bytes) != before);
      byte = 'a';
    }
  }
  const double values[] = {1, 2, 1};
  const auto* const data = reinterpret_cast<const char*>(values);
  CHECK(pdc::checksum(data, 16) != pdc::checksum(data + 8, 16));
}
