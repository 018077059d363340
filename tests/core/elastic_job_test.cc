#include "elastic_job.h"

#include <array>

namespace {

class Saboteur {
 public:
  explicit Saboteur(uint64_t seed)
      : random_(seed), places_(3 + random_() % 4), job_(draw_hosts(), seed) {}

  void run() {
    for (int place = 0; place < places_; ++place) job_.start(place);
    await_all_training();
    for (int round = 0; round < 3; ++round) {
      spring(ElasticJob::Phase(random_() % 4));
      // Some end before they have been noticed.
      std::this_thread::sleep_for(FaultyNetwork::kSilence * (random_() % 30) / 10);
      mend();
      if (random_() % 2 == 0) await_all_training();
    }
    await_all_training();
    job_.last_step = job_.furthest + 30;
    for (int place = 0; place < places_; ++place) {
      await([&] { return job_.at(place).has_ended.load(); });
      CHECK(job_.at(place).model.step == job_.last_step);
      CHECK(!std::memcmp(&job_.at(place).model, &job_.at(0).model, sizeof(ElasticModel)));
    }
  }

 private:
  std::vector<int> draw_hosts() {
    const int spread = std::array{1, 2, 6, 6}[random_() % 4];
    std::vector<int> hosts;
    for (int place = 0; place < places_; ++place) hosts.push_back(place % spread);
    return hosts;
  }

  template <typename Test>
  void await(Test is_done) {
    const auto deadline = pdc::Clock::now() + std::chrono::seconds(90);
    for (bool is_over = false; !is_over;
         std::this_thread::sleep_for(std::chrono::milliseconds(3))) {
      is_over = is_done();
      if (!job_.failure().empty()) throw std::logic_error(job_.failure());
      CHECK(pdc::Clock::now() < deadline);
    }
  }

  void await_all_training() {
    await([&] {
      restart_the_gone();
      for (int place = 0; place < places_; ++place) {
        if (job_.at(place).size != places_ || job_.at(place).is_leaving) return false;
      }
      return true;
    });
  }

  void restart_the_gone() {
    if (job_.has_lost_model) {
      for (int place = 0; place < places_; ++place) job_.network.kill(job_.at(place).id);
      for (int place = 0; place < places_; ++place) job_.at(place).thread.wait();
      job_.has_lost_model = false;
    }
    for (int place = 0; place < places_; ++place) {
      if (job_.at(place).has_ended || !job_.network.lives(job_.at(place).id)) job_.start(place);
    }
  }

  std::function<void()> draw_fault() {
    FaultyNetwork& network = job_.network;
    const int place = random_() % places_,
              other = (place + 1 + random_() % (places_ - 1)) % places_;
    ElasticJob::Process& victim = job_.at(place);
    switch (random_() % 6) {
      case 0:
        return [&] { victim.is_leaving = true; };
      case 1:
        return [&] { network.set_stopped(victim.id, true); };
      case 2:
        return [&, place, other] { network.set_cut(place, other, true); };
      case 3:
        return [&, place] {
          const auto half = [&](int of) { return (of + place) % places_ < places_ / 2; };
          for (int at = 0; at < places_ * places_; ++at) {
            network.set_cut(at / places_, at % places_, half(at / places_) != half(at % places_));
          }
        };
      default:
        return [&] { network.kill(victim.id); };
    }
  }

  void spring(ElasticJob::Phase phase) {
    const bool needs_change =
        phase == ElasticJob::Phase::kRegroup || phase == ElasticJob::Phase::kHandOver;
    const auto first = draw_fault(), second = random_() % 3 == 0 ? draw_fault() : nullptr;
    job_.set_trap(phase, [first, second] {
      first();
      if (second) second();
    });
    if (needs_change) job_.network.kill(job_.at(random_() % places_).id);
    await([&] {
      for (int place = 0; place < places_ && !job_.has_lost_model; ++place) {
        if (job_.at(place).has_ended && job_.has_trap()) job_.start(place);
      }
      return !job_.has_trap() || job_.has_lost_model;
    });
    job_.set_trap(phase, nullptr);
  }

  void mend() {
    for (int place = 0; place < places_; ++place) {
      for (int other = 0; other < place; ++other) job_.network.set_cut(place, other, false);
      if (job_.network.is_stopped(job_.at(place).id) && random_() % 3 == 0)
        job_.network.kill(job_.at(place).id);
      job_.network.set_stopped(job_.at(place).id, false);
    }
    restart_the_gone();
  }

  std::mt19937_64 random_;
  const int places_;
  ElasticJob job_;
};

}  // namespace

TEST(seeded_faults_leave_the_result_of_one_process) {
  const uint64_t seeds = is_full_test() ? 2000 : 8;
  std::atomic<uint64_t> next{0};
  const long files = entries_in("/proc/self/fd");
  std::vector<std::future<void>> all;
  // A job mostly waits.
  for (int count = is_full_test() ? 12 : 4; count > 0; --count) {
    all.push_back(std::async(std::launch::async, [&] {
      for (uint64_t seed; (seed = next++) < seeds;) {
        try {
          Saboteur(seed).run();
        } catch (const std::exception& error) {
          next = seeds;
          throw std::logic_error(pdc::text("seed ", seed, ": ", error.what()));
        }
      }
    }));
  }
  for (auto& each : all) each.get();
  CHECK(entries_in("/proc/self/fd") == files);
}
