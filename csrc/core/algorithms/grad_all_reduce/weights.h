#pragma once

#include "core/replica/replica.h"

namespace pdc {

// What each run of one replica counts for. An update uses sum(n * gradient) / sum(n), over all
// replicas and accumulated runs. All factors here are exactly 1 while the counts n are equal.
class Weights {
 public:
  // With `asks`, replicas exchange their weights before they send gradients.
  Weights(HostGroup& host, const Spec& spec, bool asks);

  // Once in each run, before its gradients are used. `call` is for what that may send.
  void note(double count, bool is_due, const Call& call);
  // Whether the plan has an op that finds the count. If not, it is number().
  bool are_counted() const { return are_counted_; }
  double number() const { return number_; }

  // Where gradients cross replicas: what the backward pass starts from. This may wait.
  double seed();
  // For the accumulator: this run's gradient's, and the sum of those in this update.
  double factor() const { return factor_; }
  double total() const { return total_; }
  // The weight of this replica's mean gradient, and with `asks` that over the mean of all
  // replicas'.
  double own() const { return unit_ * (total_ / runs_); }
  bool asks() const { return asks_; }
  double share();

  // With `were_unequal`, someone else has seen that in this update.
  void end_update(bool were_unequal = false);

  // For a checkpoint between two updates. Without them, the update of the `runs` so far stays
  // plain.
  std::string state() const;
  void resume(std::string_view state, int runs);

 private:
  void add_run(double count, bool is_due);
  void ask(double weight, const Call& call);
  std::vector<double> answers();

  HostGroup& host_;
  const int runs_;
  const bool asks_, can_differ_, are_counted_, cross_;
  const double number_;
  bool wants_to_log_;

  double unit_ = 0;  // the first count of this update that is not 0
  double factor_ = 1, total_ = 0;
  bool stays_plain_ = false, were_unequal_ = false;

  std::shared_ptr<std::vector<double>> asked_;  // by replica
  std::optional<Team::Ticket> asking_;
  bool is_due_ = false;
  double answer_ = 1;  // the seed, or the share
};

}  // namespace pdc
