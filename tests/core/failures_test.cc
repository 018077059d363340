#include <thread>

#include "ranks.h"

using namespace pdc;

namespace {

const std::vector<std::vector<int>> kFailingLayouts = {{0, 0, 0}, {0, 1, 2}, {0, 1, 1}, {0, 0, 1}};

void average(Communicator& communicator, size_t count) {
  std::vector<float> data(count);
  communicator.run(mean_of(DType::kFloat32), Buffer(data.data(), count * sizeof(float)));
}

}  // namespace

TEST(calls_of_different_sizes_fail_on_every_rank_showing_both) {
  for (const auto& layout : kFailingLayouts) {
    const auto errors = Ranks(layout).run(
        [](int rank, Communicator& communicator) { average(communicator, rank == 2 ? 5000 : 4); });
    for (const auto& error : errors) {
      CHECK(contains(error, "(4 x float32, mean)") && contains(error, "(5000 x float32, mean)"));
    }
  }
}

TEST(a_rank_that_leaves_is_named_only_by_those_that_wait_for_it) {
  for (const auto& layout : kFailingLayouts) {
    const auto errors = Ranks(layout).run([](int rank, Communicator& communicator) {
      average(communicator, 1000);
      if (rank != 2) average(communicator, 1000);
    });
    CHECK(contains(errors[0], "rank 2 (") && contains(errors[0], "exited"));
    CHECK(contains(errors[1], "rank 2 (") && errors[2].empty());
  }
}

TEST(a_silent_rank_is_named_at_the_timeout_and_not_its_waiting_neighbour) {
  for (const auto& layout : kFailingLayouts) {
    Ranks ranks(layout);
    ranks.options.patience.timeout = Seconds(1.5);
    std::atomic<int> waiting{2};
    std::vector<std::string> errors(2);
    ranks.succeed([&](int rank, Communicator& communicator) {
      while (rank == 2 && waiting > 0) std::this_thread::sleep_for(kTick);
      if (rank == 2) return;
      try {
        average(communicator, 10);
      } catch (const CommunicationError& error) {
        errors[rank] = error.what();
      }
      --waiting;
    });
    for (const auto& error : errors) CHECK(contains(error, "has waited 1.5 s for rank 2 ("));
  }
}

TEST(closing_with_a_transfer_under_way_fails_the_peers_and_does_not_hang) {
  for (const auto& layout : kFailingLayouts) {
    std::promise<void> started;
    const auto has_started = started.get_future().share();
    const auto errors = Ranks(layout).run([&](int rank, Communicator& communicator) {
      if (rank != 0) {
        std::shared_future(has_started).wait();
        std::this_thread::sleep_for(4 * kTick);
        return average(communicator, 1000);
      }
      const auto data = std::make_shared<std::vector<float>>(1000);
      communicator.start(mean_of(DType::kFloat32), Buffer(data->data(), 4000), data,
                         Communicator::Waiting::kLater);
      std::this_thread::sleep_for(kTick);
      started.set_value();
    });
    CHECK(contains(errors[1], "rank 0") && contains(errors[2], "rank 0"));
  }
}

TEST(a_mistake_in_the_next_call_does_not_fail_a_slow_rank_in_this_one) {
  for (const auto& layout : kFailingLayouts) {
    std::atomic<int> failed{0}, finished{0};
    const auto errors = Ranks(layout).run([&](int rank, Communicator& communicator) {
      const auto slowly = [&](Hierarchy& ranks) {
        float value = 1;
        ranks.run(mean_of(DType::kFloat32), Buffer(&value, sizeof value));
        if (rank != 2) return;
        while (failed == 0) std::this_thread::sleep_for(kTick / 5);
        std::this_thread::sleep_for(2 * kTick);
        communicator.channel().check();
      };
      communicator.wait(
          communicator.start(mean_of(DType::kFloat32), slowly, Communicator::Waiting::kSoon));
      ++finished;
      if (rank == 0) communicator.channel().record_failure("a mistake."), ++failed;
      average(communicator, 10);
    });
    CHECK(finished == 3);
    for (const auto& error : errors) CHECK(contains(error, "a mistake."));
  }
}

TEST(a_slow_rank_that_gets_no_further_hears_of_the_later_mistake) {
  const auto errors = Ranks({0, 1}).run([](int rank, Communicator& communicator) {
    const auto in_vain = [&](Hierarchy&) {
      if (rank == 1) communicator.channel().take(0, Channel::kPlan);
    };
    communicator.wait(
        communicator.start(mean_of(DType::kFloat32), in_vain, Communicator::Waiting::kSoon));
    communicator.channel().fail("a mistake.");
  });
  CHECK(errors[1] == "a mistake. (Reported by rank 0.)");
}

TEST(a_rank_that_dies_after_it_has_closed_does_not_fail_a_slow_one) {
  Ranks ranks({0, 1});
  std::promise<void> dead;
  const auto has_died = dead.get_future();
  auto slow = std::async(std::launch::async, [&] {
    Communicator communicator(ranks.controls[1], ranks.options);
    const auto slowly = [&](Hierarchy& both) {
      both.barrier(mean_of(DType::kFloat32));
      has_died.wait();
      std::this_thread::sleep_for(2 * kTick);
      communicator.channel().check();
    };
    communicator.wait(
        communicator.start(mean_of(DType::kFloat32), slowly, Communicator::Waiting::kSoon));
  });
  Communicator(ranks.controls[0], ranks.options).run(mean_of(DType::kFloat32), {});
  ranks.controls[0].reset();  // with no goodbye
  dead.set_value();
  slow.get();
}
