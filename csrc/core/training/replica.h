#pragma once

#include <any>
#include <atomic>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/training/drift.h"
#include "core/training/engine.h"
#include "core/training/gather.h"
#include "core/training/join.h"

namespace pdc {

// What the ops of one transpiled program share in one scope. Each op is one method, and a token
// keeps them in order.
class Replica {
 public:
  struct Options {
    int buckets = 0;
    int accumulate_steps = 1;
    bool sums = false;                 // gradients are added up, not averaged
    std::vector<std::string> watched;  // the variables that the drift check is given
    size_t trained = 0;                // how many of those, from the first, the optimizer writes
    EngineFactory make_engine = make_host_engine;
  };
  // When and how the replicas of LocalSGD meet.
  struct Schedule {
    int64_t k_steps;
    int64_t begin_step;
    OuterOptimizer outer;

    bool meets_after(int64_t step) const {
      return step <= begin_step || (step - begin_step) % k_steps == 0;
    }
  };
  // `steps` is the program's count of those that have ended.
  struct LocalRun {
    Tensor steps;
    Schedule schedule;
    std::vector<Tensor> parameters;
  };

  Replica(Seat seat, const Options& options);
  ~Replica() { engine_->close(); }

  Seat& seat() { return seat_; }
  DriftCheck& drift() { return drift_; }
  int device() const { return engine_->device(); }

  // Between steps.
  void broadcast(const std::vector<Tensor>& variables, int root_rank);
  void average(const std::vector<Tensor>& variables);
  // From now on, after its warm-up. With `rules`, a list a bucket, we do the optimizer's work.
  void compress(const Compressor::Options& options, Tensor steps, Tensor state,
                std::vector<std::vector<UpdateRule>> rules);
  std::string gather_from_ranks(Call::Kind kind, std::string own);
  uint64_t steps() const { return step_; }
  std::string accumulated(int bucket) { return engine_->sums(bucket); }
  // After the scope has been loaded. Without sums, no run of the next update has been made.
  void resume(uint64_t steps, const std::vector<std::string_view>& sums);
  // If the last step never ended, fails the communicator on all ranks.
  void report_abandoned_step();

  // A step that shares gradients. `state` is as for ShardedUpdate::settle().
  void begin_step(const std::vector<Tensor>& watched, const std::vector<Tensor>& state = {});
  // Next, under loss scaling. `unit` is the scale that sums and residuals are in, or at first 0.
  // `dtypes` has the buckets'.
  void follow_loss_scale(const Tensor& scale, const Tensor& unit, const std::vector<DType>& dtypes);
  // Whether this step averages and updates, or only accumulates.
  bool update_is_due() const { return step_ % accumulate_steps_ == 0; }
  void start(int bucket, std::vector<Tensor> gradients);
  void wait(int bucket);
  // The rows of all replicas, or in a run that only accumulates the given ones.
  std::vector<Tensor> gather_rows(int table, const std::vector<Tensor>& rows);
  void gather_turns(const std::vector<Tensor>& gradients);
  void take_turn(int turn, const std::vector<Tensor>& gradients);
  bool runs_optimizer() const { return update_is_due() && !runs_own_update(); }
  void end_step();

  // In steps that run our own update, start() and wait() send nothing, and these do.
  bool runs_own_update() const { return !rules_.empty() && compresses(); }
  size_t gradients_in(int bucket) const { return rules_.at(bucket).size(); }
  // Makes loss scaling's verdict the same on all replicas. If it is true, nothing is updated.
  void share_overflow(const Tensor& has_overflowed);
  void start_update(int bucket, std::vector<Tensor> gradients, const std::vector<Tensor>& operands);
  void finish_update(int bucket, const std::vector<Tensor>& operands);

  // From shard() on, each rank updates its own part of the parameters.
  void shard(const ShardedUpdate::Options& options);
  ShardedUpdate& sharded() { return *sharded_; }
  // Between steps. Unless it is -1, the root's whole variables are broadcast first.
  void settle_shards(const std::vector<Tensor>& state, int root);
  void share_norms(const std::vector<int>& parameters, const std::vector<Tensor>& norms);
  void update_shards(const std::vector<Tensor>& operands);

  // LocalSGD, in replica_local.cc. `steps` is the program's count of those that have ended.
  //
  // A parameter that the script sets between two steps starts anew: its snapshot is taken again
  // and its velocity cleared, so that no meeting takes the change for training.
  //
  // Where the snapshots and velocities are from now on. The parameters equal the snapshots.
  void keep(std::vector<Tensor> snapshots, std::vector<Tensor> velocities, Engine::Extent watched);
  // Between steps, looks for what has been set. With `accept`, the change was ours.
  void settle_parameters(const Tensor& steps, std::vector<Tensor> parameters, bool accept);
  void begin_local_step(const Tensor& steps, std::vector<Tensor> parameters);
  void end_local_step(const Tensor& steps, const Schedule& schedule, std::vector<Tensor> parameters,
                      std::vector<Tensor> constants);

  // Around a loop whose length differs between ranks. These are in replica_join.cc.
  void begin_join();
  // Serves the other ranks until all have run out, and gives all the `variables` of the last.
  void finish_join(std::vector<Tensor> variables, const std::optional<LocalRun>& local);
  void abandon_join(const std::string& cause);

  // For the ops' own use. It lives as long as the replica.
  std::any attachment;

 private:
  bool compresses() const { return update_is_due() && warmup_steps_ && engine_->is_warm(); }
  void check_drift(uint64_t step, const std::vector<Tensor>& watched);
  void heed_samples();
  void zero_sums();
  void finish_transfer(int bucket);
  void settle(const Call& call, const std::vector<Tensor>& watched,
              const std::vector<Tensor>& state);
  Team::Waiting waiting_for(int bucket) const;
  void open_step();
  void close_step();
  void serve_round(int runs, const LocalState& state);
  Call call_for_rows(uint64_t step) const;
  // What one run's gradient is multiplied by.
  double share_of_a_run();
  void fail_for_abandoned_step();
  void require_no_open_step();
  LocalState local_state(std::vector<Tensor> parameters) const;
  void note_parameters(const std::vector<Tensor>& parameters);
  void accept_parameters(const std::vector<Tensor>& parameters);
  void restart_set_parameters(const Tensor& steps, std::vector<Tensor> parameters);
  void compare_starts(std::vector<Tensor> constants);
  Call call_in_step(Call::Kind kind, int bucket = -1) const;

  Seat seat_;
  const std::unique_ptr<Engine> engine_;
  DriftCheck drift_;
  const int accumulate_steps_;
  const Op op_;
  const int buckets_;
  std::map<int, SparseRows> tables_;
  GradientTurns turns_;
  std::optional<int64_t> warmup_steps_;                   // if there is a codec
  std::function<void(double factor)> rescale_residuals_;  // if there are any in scaled units
  std::vector<std::vector<UpdateRule>> rules_;
  std::unique_ptr<ShardedUpdate> sharded_;
  std::optional<Join> join_;
  // Of this step.
  uint64_t step_began_ = 0;  // for the timeline
  bool has_overflowed_ = false, is_spoiled_ = false;
  std::set<int> under_way_;  // buckets
  // Of LocalSGD.
  LocalState local_;  // without the parameters, whose memory may change
  Engine::Extent watched_ = Engine::Extent::kSample;
  std::vector<uint64_t> as_left_;  // the parameters' checksums after our last change
  std::vector<float> were_set_;    // 1 for those that the script has set since the last meeting
  // Atomic, to notice a script that lets several threads into one scope.
  std::atomic<uint64_t> step_{0};
  std::atomic<bool> step_is_open_{false};
};

}  // namespace pdc
