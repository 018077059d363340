// Teams of threads, and what training builds on them.
#include <cmath>

#include "core/collectives/gather.h"
#include "programs.h"

namespace {

std::vector<double> ramp(size_t count, double factor) {
  std::vector<double> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = factor * (i % 97);
  return values;
}

bool is_ramp(const std::vector<double>& values, double factor) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (!(std::abs(values[i] - factor * (i % 97)) < 1e-10)) return false;
  }
  return true;
}

}  // namespace

TEST(teams_average_add_up_and_broadcast_with_several_under_way) {
  in_every_team([](pdc::HostGroup& host) {
    const int last = host.replicas() - 1;
    // The largest is more than one piece.
    for (const size_t count : {0, 1, 33, 33'001}) {
      const Call calls[] = {mean_of(DType::kFloat64),
                            {Call::Kind::kAllReduce, DType::kFloat64, -1, -1, pdc::Op::kSum},
                            {Call::Kind::kBroadcast, DType::kByte, last}};
      std::vector<std::vector<double>> data(6, ramp(count, host.replica()));
      std::vector<pdc::Team::Ticket> tickets;
      for (int i = 0; i < 3; ++i) {
        const auto buffer = pdc::buffer_over(
            {over(data[2 * i], DType::kFloat64), over(data[2 * i + 1], DType::kFloat64)});
        tickets.push_back(host.start(calls[i], buffer, nullptr, pdc::Team::Waiting::kLater));
      }
      for (const auto ticket : tickets) host.wait(ticket);
      const double factors[] = {last / 2.0, last / 2.0 * host.replicas(), 1.0 * last};
      for (int i = 0; i < 6; ++i) CHECK(is_ramp(data[i], factors[i / 2]));
    }
  });
}

TEST(rows_of_any_length_are_gathered_in_replica_order) {
  in_every_team([](pdc::HostGroup& host) {
    // Replica r has r rows, twice over.
    std::vector<int64_t> ids(host.replica(), host.replica());
    std::vector<float> values(3 * ids.size(), 4.0f * host.replica());
    pdc::SparseRows rows;
    for (int run = 0; run < 2; ++run) {
      rows.add({over(ids, DType::kByte), over(values, DType::kFloat32)}, 0.5);
    }
    const auto all = rows.gather(host, {}, 0.5, 1);
    size_t row = 0;
    for (int replica = 0; replica < host.replicas(); ++replica) {
      for (int i = 0; i < 2 * replica; ++i, ++row) {
        CHECK(reinterpret_cast<int64_t*>(all[0].data)[row] == replica);
        CHECK(reinterpret_cast<float*>(all[1].data)[3 * row + 2] == replica);
      }
    }
    CHECK(all[0].bytes == 8 * row && all[1].count() == 3 * row);
    rows.add({over(ids, DType::kByte), over(values, DType::kFloat32)}, 1);
    rows.discard();
    CHECK(rows.gather(host, {}, 1, 1)[1].bytes == 0);
  });
}

TEST(turns_give_each_replicas_share_of_mixed_dtypes) {
  in_every_team([](pdc::HostGroup& host) {
    const double replicas = host.replicas();
    std::vector<float> odd(3, host.replica());
    std::vector<double> wide = ramp(50, host.replica());
    const std::vector gradients{over(odd, DType::kFloat32), over(wide, DType::kFloat64)};
    Program program(host, {{"algorithm", "update_in_turns"}});
    program.run("gather_turns", gradients);
    for (int turn = 0; turn <= replicas; ++turn) {
      program.run("take_turn", gradients, turn);
      const double expected = turn < replicas ? turn / replicas : (replicas - 1) / 2;
      CHECK(std::abs(odd[2] - expected) < 1e-6 && is_ramp(wide, expected));
    }
  });
}

TEST(an_average_of_several_slices_applies_the_outer_optimizer) {
  const auto body = [](pdc::HostGroup& host) {
    constexpr size_t kCount = 550'003;
    auto parameter = ramp(kCount, 10), snapshot = parameter, velocity = ramp(kCount, 4);
    const Tensors parameters{over(parameter, DType::kFloat64)};
    Program program(host, local_sgd(1, 0, {0.25, 0.5}));
    program.run("keep_snapshots",
                {over(snapshot, DType::kFloat64), over(velocity, DType::kFloat64)});
    program.run("begin_local_step", parameters);
    for (size_t i = 0; i < kCount; ++i) parameter[i] -= 2.0 * host.replica() * (i % 97);
    program.run("end_local_step", parameters);
    // The mean delta is 1.
    CHECK(is_ramp(velocity, 3) && is_ramp(snapshot, 10 - 0.25 * 2.5) && parameter == snapshot);
  };
  for (const std::string& error : on_every_replica({{0}, 2}, body)) CHECK(error.empty());
}

TEST(threads_that_differ_or_give_up_fail_every_replica) {
  const auto all_say = [](const std::string& part, double timeout, auto odd_one) {
    const auto body = [&](pdc::HostGroup& host) {
      std::vector<double> values(8);
      if (host.replica() == 3) return odd_one(host, values);
      host.run(mean_of(DType::kFloat64), pdc::Buffer(values.data(), 64));
    };
    const auto errors = on_every_replica({{0, 0}, 2}, body, timeout);
    for (int replica = 0; replica < 3; ++replica) CHECK(contains(errors[replica], part));
  };
  all_say("Every thread must make the same calls", 60, [](pdc::HostGroup& host, auto& values) {
    host.run(mean_of(DType::kFloat64), pdc::Buffer(values.data(), 56));
  });
  all_say("it threw", 60,
          [](pdc::HostGroup& host, auto&) { host.channel().record_failure("it threw"); });
  all_say("timeout", 1, [](pdc::HostGroup&, auto&) {});
}
