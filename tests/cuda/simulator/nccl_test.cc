// The order of the streams, and what happens when NCCL or a peer fails. These tests hold a stream
// up, which only the simulator allows.
#include "../replicas.h"

namespace {

const Layout kTwoRanks{{0, 0}, 1};

// Until it is opened, the stream does nothing more.
class Gate {
 public:
  explicit Gate(cudaStream_t stream) {
    simulator::enqueue(stream, [opened = opening_.get_future().share()] { opened.wait(); });
  }
  void open() { opening_.set_value(); }

 private:
  std::promise<void> opening_;
};

// The rest of a step, once the ranks have met for the drift check.
void exchange(Trainee& trainee, const Tensors& gradients) {
  trainee.start(0, gradients);
  trainee.wait(0);
  trainee.end_step();
}

void average(Trainee& trainee, const Tensors& gradients, const Tensors& weights = {}) {
  trainee.begin_step(weights);
  exchange(trainee, gradients);
}

Tensors ones(const Trainee& trainee) {
  return {trainee.memory.make(DType::kFloat32, Values(600, 1)),
          trainee.memory.make(DType::kFloat32, {1})};
}

// Past the drift check's early full checks.
void settle_in(Trainee& trainee, const Tensors& gradients, const Tensors& weights = {}) {
  for (int step = 0; step < 9; ++step) average(trainee, gradients, weights);
  trainee.memory.values_of(gradients[0]);
}

// Fetches a result, as a script does, and begins the next step.
void step_and_go_on(Trainee& trainee, const Tensors& gradients) {
  for (int step = 0; step < 2; ++step) {
    average(trainee, gradients);
    trainee.memory.values_of(gradients[0]);
  }
}

template <typename Body>
std::vector<std::string> errors_of(Body body, double timeout = 60, const Layout& layout = kTwoRanks,
                                   const Fields& spec = {}) {
  const auto errors = on_every_replica(
      layout,
      [&](pdc::HostGroup& host) {
        Trainee trainee(host, kOnOneGpu, spec);
        body(trainee, host.replica());
      },
      timeout);
  CHECK(nccl_faults.open_communicators == 0);
  return errors;
}

}  // namespace

TEST(a_step_takes_no_memory_and_starts_a_transfer_without_waiting_for_the_device) {
  for (const std::string codec : {"", "fp16", "onebit", "topk", "powersgd"}) {
    const NamedCodec named{codec, codec == "topk" ? 1 : 2};
    const Fields spec =
        codec.empty() ? Fields() : with_codec(kTwoRanks, named, {{{20, 30}, {1, 1}}});
    const auto errors = errors_of(
        [&](Trainee& trainee, int rank) {
          const Memory& memory = trainee.memory;
          const Tensors gradients = ones(trainee), weights = ones(trainee),
                        late{memory.make(DType::kFloat32, Values(600, 2 + 2 * rank))};
          settle_in(trainee, gradients, weights);
          const std::string bytes = memory.bytes_of(late[0]);

          const size_t allocations = simulator::allocations;
          for (int step = 0; step < 3; ++step) {
            trainee.begin_step(weights);
            Gate backward_pass(memory.stream());
            memory.write(gradients[0], bytes);
            trainee.start(0, gradients);
            backward_pass.open();
            trainee.wait(0);
            trainee.end_step();
          }
          CHECK(simulator::allocations == allocations);
          CHECK(are_alike(memory.values_of(gradients[0]), Values(600, 3), 1e-5));
        },
        60, kTwoRanks, spec);
    CHECK(errors[0].empty() && errors[1].empty());
  }
}

TEST(the_backward_pass_goes_on_while_a_bucket_waits_for_a_peer) {
  std::promise<void> has_gone_on;
  const auto errors = errors_of(
      [&](Trainee& trainee, int rank) {
        const Tensors gradients = ones(trainee);
        settle_in(trainee, gradients);
        trainee.begin_step();
        if (rank == 1) has_gone_on.get_future().wait();
        trainee.start(0, gradients);
        if (rank == 0)
          simulator::enqueue(trainee.memory.stream(), [&] { has_gone_on.set_value(); });
        trainee.wait(0);
        trainee.end_step();
      },
      10);
  CHECK(errors[0].empty() && errors[1].empty());
}

TEST(a_rank_that_ends_with_transfers_under_way_finishes_them) {
  const auto errors = errors_of([&](Trainee& trainee, int rank) {
    const Tensors gradients = ones(trainee);
    settle_in(trainee, gradients);
    trainee.begin_step();
    if (rank == 1) return trainee.start(0, gradients);
    usleep(300000);
    exchange(trainee, gradients);
    usleep(300000);
    CHECK(trainee.memory.values_of(gradients[0]) == Values(600, 1));
    trainee.replica.host().channel().check_usable();
  });
  CHECK(errors[0].empty() && errors[1].empty());
}

TEST(a_peer_that_has_exited_is_named_and_the_device_is_set_free) {
  const auto errors = errors_of([&](Trainee& trainee, int rank) {
    const Tensors gradients = ones(trainee);
    settle_in(trainee, gradients);
    trainee.begin_step();
    if (rank == 1) return;
    exchange(trainee, gradients);
    step_and_go_on(trainee, gradients);
  });
  CHECK(
      contains(errors[0], "rank 1 (127.0.0.1:") &&
      contains(errors[0], "exited while rank 0 waited for it in all_reduce of bucket 0, step 10"));
}

TEST(a_silent_peer_is_named_at_the_timeout) {
  std::promise<void> has_failed;
  const auto errors = errors_of(
      [&](Trainee& trainee, int rank) {
        const Tensors gradients = ones(trainee);
        settle_in(trainee, gradients);
        trainee.begin_step();
        if (rank == 1) has_failed.get_future().wait();
        const std::shared_ptr<void> telling(nullptr, [&](void*) {
          if (rank == 0) has_failed.set_value();
        });
        exchange(trainee, gradients);
        step_and_go_on(trainee, gradients);
      },
      3);
  for (const std::string& error : errors)
    CHECK(contains(error, "timeout: rank 0 has waited 3 s for rank 1"));
}

TEST(an_error_of_nccl_reaches_every_replica) {
  for (const auto fault : {&NcclFaults::refuses_calls, &NcclFaults::reports_an_error}) {
    std::atomic<int> ready{0};
    const auto errors = errors_of(
        [&](Trainee& trainee, int) {
          const Tensors gradients = ones(trainee);
          settle_in(trainee, gradients);
          if (++ready == 4) nccl_faults.*fault = 3;
          while (nccl_faults.*fault < 0) usleep(1000);
          step_and_go_on(trainee, gradients);
        },
        60, {{0, 0}, 2});
    nccl_faults.*fault = -1;
    const char* const words = fault == &NcclFaults::refuses_calls
                                  ? "ncclAllReduce says \"invalid usage\""
                                  : "\"a system error\"";
    for (const std::string& error : errors)
      CHECK(contains(error, "for rank 1") && contains(error, words) &&
            contains(error, "the last error"));
  }
}

TEST(a_transfer_that_fails_after_its_start_throws_before_the_update) {
  bool has_started = false;
  const auto errors = errors_of(
      [&](Trainee& trainee, int) {
        const Tensors gradients = ones(trainee);
        settle_in(trainee, gradients);
        trainee.begin_step();
        Gate backward_pass(trainee.memory.stream());
        trainee.start(0, gradients);
        has_started = true;
        nccl_faults.reports_an_error = 0;
        backward_pass.open();
        trainee.wait(0);
      },
      60, {{0}, 1});
  CHECK(has_started && contains(errors[0], "a system error"));
}

TEST(connecting_ends_at_the_timeout) {
  nccl_faults.never_connects = 1;
  const auto errors =
      errors_of([&](Trainee& trainee, int) { step_and_go_on(trainee, ones(trainee)); }, 2);
  for (const std::string& error : errors) CHECK(contains(error, "timeout"));
}

TEST(an_abandoned_step_frees_the_peers_device) {
  const auto errors = errors_of([&](Trainee& trainee, int rank) {
    const Tensors gradients = ones(trainee);
    settle_in(trainee, gradients);
    if (rank == 1) trainee.begin_step();
    step_and_go_on(trainee, gradients);
  });
  for (const std::string& error : errors)
    CHECK(contains(error, "a transfer was abandoned: step 10"));
}

TEST(a_library_that_will_not_do_and_a_gradient_on_the_cpu_are_refused) {
  const Layout alone{{0}, 1};
  const Site old{kOnOneGpu.device, [](const char* name) {
                   return contains(name, "RankConfig") ? nullptr : find_in_nccl_stand_in(name);
                 }};
  CHECK(contains(on_every_replica(alone, [&](pdc::HostGroup& host) { Trainee(host, old, {}); })[0],
                 "cannot find ncclCommInitRankConfig"));
  const auto errors =
      errors_of([](Trainee& trainee,
                   int) { average(trainee, {Memory(Tensor::kHost).zeros(DType::kFloat32, 3)}); },
                60, alone);
  CHECK(contains(errors[0], "a parameter or gradient is on the CPU"));
  nccl_faults.version = 21805;
  CHECK(contains(errors_of([](Trainee&, int) {}, 60, alone)[0], "needs NCCL 2.19 or later"));
}
