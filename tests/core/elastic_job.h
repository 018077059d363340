// An elastic job of threads: the real core, under a loop like that of elastic().
#pragma once

#include <cmath>
#include <list>

#include "core/elastic/member.h"
#include "faulty_network.h"
#include "programs.h"

// Each step's gradient depends on the weights and on every row, so a lost or repeated one shows.
struct ElasticModel {
  static constexpr int kRows = 13, kValues = 200;

  // Of the mean over some rows.
  std::vector<double> gradient(int first, int stride, double& rows) const {
    std::vector<double> sums(kValues);
    for (int row = first; row < kRows; row += stride, ++rows) {
      for (int at = 0; at < kValues; ++at)
        sums[at] += weights[at] - (step * 7 + row * row + at) % 11;
    }
    for (double& each : sums) each /= rows;
    return sums;
  }
  void update(const std::vector<double>& mean) {
    for (int at = 0; at < kValues; ++at) weights[at] -= 0.001 * mean[at];
    ++step;
  }

  int64_t step = 0;
  double weights[kValues] = {};
};

class ElasticJob {
 public:
  enum class Phase { kStep, kRegroup, kHandOver, kSave };
  struct Process {
    pdc::ProcessId id = 0;
    std::atomic<bool> is_leaving{false}, has_ended{false};
    std::atomic<int> size{0};  // of the view in which it has last made a step
    std::atomic<int64_t> steps_there{0};
    ElasticModel model;
    std::future<void> thread;
  };

  ElasticJob(std::vector<int> hosts, uint64_t seed)
      : network(hosts.size(), seed), hosts_(std::move(hosts)), present_(hosts_.size()) {}
  ~ElasticJob() {
    for (Process& each : processes_) network.kill(each.id);
    for (Process& each : processes_) each.thread.wait();
  }

  Process& at(int place) { return *present_[place]; }

  void start(int place) {
    Process& own = processes_.emplace_back();
    present_[place] = &own;
    pdc::Job job{place, {}, "", kTestKey};
    for (size_t each = 0; each < hosts_.size(); ++each) {
      job.endpoints.push_back(pdc::text("127.0.0.", 1 + hosts_[each], ":", 1 + each));
    }
    // No job starts short of ranks.
    pdc::Member::Options options{1, -1, {}, pdc::Seconds(600)};
    options.link = [&](pdc::ProcessId id) { return network.links_of(own.id = id); };
    const auto member = std::make_shared<pdc::Member>(job, options);
    std::lock_guard lock(mutex_);
    // A newcomer's own values must never count.
    own.model = saved_.value_or(ElasticModel{0, {place * 100.0}});
    own.thread = std::async(std::launch::async, [this, &own, member] { live(own, *member); });
  }

  // It runs once, in the next process that comes there.
  void set_trap(Phase phase, std::function<void()> trap) {
    std::lock_guard lock(mutex_);
    trap_ = {phase, std::move(trap)};
  }
  bool has_trap() {
    std::lock_guard lock(mutex_);
    return trap_.second != nullptr;
  }
  std::string failure() {
    std::lock_guard lock(mutex_);
    return failure_;
  }

  FaultyNetwork network;
  std::atomic<int64_t> last_step{INT64_MAX}, furthest{0};
  std::atomic<bool> has_lost_model{false};

 private:
  void pass(Phase phase) {
    std::lock_guard lock(mutex_);
    if (trap_.second && trap_.first == phase) std::exchange(trap_.second, nullptr)();
  }

  void live(Process& own, pdc::Member& member) {
    try {
      train(own, member);
    } catch (const std::exception& error) {
      const bool is_alive = network.lives(own.id);
      std::lock_guard lock(mutex_);
      if (is_alive && contains(error.what(), "all ranks that had the model are lost")) {
        has_lost_model = true;
      } else if (is_alive && failure_.empty()) {
        failure_ = pdc::text("rank ", pdc::place_of(own.id), ": ", error.what());
      }
    }
    member.leave();
    own.has_ended = true;
  }

  void train(Process& own, pdc::Member& member) {
    // A view's replica stays until the next has taken its place.
    for (std::unique_ptr<Program> program; await_view(own, member);) {
      const pdc::View view = member.view();
      const auto control = member.open_control();
      try {
        pass(Phase::kRegroup);
        program = connect(view, control);
        catch_up(own, view, program->replica);
        member.note_state();
        if (!make_steps(own, member, *program)) return;
      } catch (const pdc::CommunicationError&) {
        if (!control->is_cut_short()) throw;
      }
    }
  }

  bool await_view(Process& own, pdc::Member& member) {
    own.size = 0;
    member.get_ready();
    for (auto outcome = pdc::Member::Outcome::kWaiting; network.lives(own.id) && !own.is_leaving;) {
      if ((outcome = member.await_view()) == pdc::Member::Outcome::kWaiting) continue;
      return outcome == pdc::Member::Outcome::kInstalled;
    }
    return false;
  }

  std::unique_ptr<Program> connect(const pdc::View& view, std::shared_ptr<pdc::Control> control) {
    pdc::Communicator::Options options;
    std::map<int, int> numbers;
    std::vector<pdc::ProcessId> firsts;
    for (const auto& each : view.members) {
      const auto [host, is_first] = numbers.emplace(hosts_[pdc::place_of(each.id)], numbers.size());
      options.host_of.push_back(host->second);
      if (is_first) firsts.push_back(each.id);
    }
    options.connect = network.transport_among(firsts);
    options.patience.timeout = pdc::Seconds(60);
    options.sizes = {1024, 1024, 4096, 128};
    const Fields weighting{{"source", "given"}, {"number", pdc::Spec()}, {"crosses", false}};
    return std::make_unique<Program>(
        pdc::HostGroup(std::make_shared<pdc::Team>(control, options, 1), 0),
        Fields{{"min_ranks", 1}, {"weighting", weighting}} | with_buckets({1, 1}, DType::kFloat64));
  }

  void catch_up(Process& own, const pdc::View& view, pdc::Replica& replica) {
    std::vector<int64_t> steps(view.members.size());
    steps[replica.host().replica()] = view.find(own.id)->has_state ? own.model.step : -1;
    replica.host().run({Call::Kind::kElastic, DType::kInt64, -1, -1, pdc::Op::kSum},
                       pdc::Buffer(steps.data(), steps.size() * sizeof(int64_t)));
    const int donor = std::max_element(steps.begin(), steps.end()) - steps.begin();
    if (*std::min_element(steps.begin(), steps.end()) < 0) pass(Phase::kHandOver);
    ElasticModel copy = own.model;
    replica.host().run({Call::Kind::kElastic, DType::kByte, donor},
                       pdc::Buffer(&copy, sizeof copy));
    // One that is not behind must have had the same bits.
    CHECK(steps[replica.host().replica()] < copy.step ||
          !std::memcmp(&copy, &own.model, sizeof copy));
    own.model = copy;
  }

  // Returns whether it is to be in another view.
  bool make_steps(Process& own, pdc::Member& member, Program& program) {
    using Outcome = pdc::Rounds::Outcome;
    pdc::Replica& replica = program.replica;
    const auto meet = [&] { replica.gather_from_ranks(Call::Kind::kElastic, "x"); };
    const pdc::Ballot ballot = member.view().ballot;
    for (own.steps_there = 0; own.model.step < last_step; ++own.steps_there) {
      if (!network.lives(own.id)) return false;
      const pdc::Ballot newest = note_step({}, nullptr);
      replica.rounds().prepare(pdc::Rounds::Mode::kUsual, own.is_leaving || member.has_applicant());
      std::vector<double> rows{0};
      auto gradient =
          own.model.gradient(replica.host().replica(), replica.host().replicas(), rows[0]);
      const pdc::Tensor all = over(gradient, DType::kFloat64);
      program.begin_step();
      program.run("weigh", {over(rows, DType::kFloat64)}, 1);
      program.start(0, {all.part(0, 30)});
      pass(Phase::kStep);
      program.start(1, {all.part(30, all.count() - 30)});
      for (int bucket : {0, 1}) program.wait(bucket);
      program.end_step();
      const Outcome outcome = replica.rounds().take_outcome();
      if (outcome == Outcome::kVoid) return true;
      // No group goes on once a later one has.
      CHECK(!(ballot < newest));
      own.model.update(gradient);
      note_step(ballot, &own.model);
      own.size = replica.host().replicas();
      if (own.model.step % 5 == 0) {
        meet();
        pass(Phase::kSave);
        if (replica.host().replica() == 0) save(own.model);
        meet();
      }
      if (outcome == Outcome::kRoundBeforeChange) return meet(), true;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    meet();
    member.finish();
    return false;
  }

  void save(const ElasticModel& model) {
    std::lock_guard lock(mutex_);
    saved_ = model;
  }

  // Holds a model to one process's. Returns the newest view that has made a step.
  pdc::Ballot note_step(const pdc::Ballot& ballot, const ElasticModel* model) {
    std::lock_guard lock(mutex_);
    while (model && oracle_.back().step < model->step) {
      double rows = 0;
      ElasticModel next = oracle_.back();
      next.update(next.gradient(0, 1, rows));
      oracle_.push_back(next);
      furthest = next.step;
    }
    for (int at = 0; model && at < ElasticModel::kValues; ++at) {
      CHECK(std::abs(model->weights[at] - oracle_[model->step].weights[at]) < 1e-9);
    }
    return newest_ = std::max(newest_, ballot);
  }

  const std::vector<int> hosts_;
  std::list<Process> processes_;
  std::vector<Process*> present_;

  std::mutex mutex_;
  std::pair<Phase, std::function<void()>> trap_;
  std::optional<ElasticModel> saved_;
  std::deque<ElasticModel> oracle_{1};
  pdc::Ballot newest_;
  std::string failure_;
};
