// A Replica's part in LocalSGD.
#include "core/training/replica.h"

namespace pdc {

LocalState Replica::local_state(std::vector<Tensor> parameters) const {
  return {std::move(parameters), local_.snapshots, local_.velocities};
}

void Replica::keep(std::vector<Tensor> snapshots, std::vector<Tensor> velocities,
                   Engine::Extent watched) {
  local_ = {{}, std::move(snapshots), std::move(velocities)};
  watched_ = watched;
  accept_parameters(local_.snapshots);
}

void Replica::note_parameters(const std::vector<Tensor>& parameters) {
  as_left_ = engine_->checksums(parameters, watched_);
}

void Replica::accept_parameters(const std::vector<Tensor>& parameters) {
  note_parameters(parameters);
  were_set_.assign(parameters.size(), 0);
}

void Replica::restart_set_parameters(const Tensor& steps, std::vector<Tensor> parameters) {
  const std::vector<uint64_t> before = std::move(as_left_);
  note_parameters(parameters);
  // Not in the startup program, because users load weights after that.
  if (engine_->count_in(steps) == 0) {
    return engine_->take_snapshots(local_state(std::move(parameters)));
  }
  LocalState set;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (as_left_[i] == before.at(i)) continue;
    were_set_[i] = 1;
    set.parameters.push_back(parameters[i]);
    set.snapshots.push_back(local_.snapshots[i]);
    if (!local_.velocities.empty()) set.velocities.push_back(local_.velocities[i]);
  }
  if (set.parameters.empty()) return;
  engine_->take_snapshots(set);
  engine_->on_host(set.velocities, [](const std::vector<Tensor>& velocities) {
    for (const Tensor& each : velocities) std::fill_n(each.data, each.bytes, 0);
    return true;
  });
}

void Replica::settle_parameters(const Tensor& steps, std::vector<Tensor> parameters, bool accept) {
  require_no_open_step();
  accept ? accept_parameters(parameters) : restart_set_parameters(steps, std::move(parameters));
}

void Replica::begin_local_step(const Tensor& steps, std::vector<Tensor> parameters) {
  open_step();
  step_ = engine_->count_in(steps) + 1;
  drift_.count_step();
  restart_set_parameters(steps, std::move(parameters));
}

// The parameters differ by now, but where they started from must not.
void Replica::compare_starts(std::vector<Tensor> constants) {
  if (seat_.replicas() == 1) return;
  const size_t first_snapshot = constants.size();
  constants.insert(constants.end(), local_.snapshots.begin(), local_.snapshots.end());
  if (!drift_.compare_if_due(step_, constants)) drift_.offer_sample(step_, constants);
  std::vector<float> counts = were_set_;
  counts.push_back(1);  // of the replicas that have not run out inside join()
  seat_.run({Call::Kind::kDriftCheck, DType::kFloat32, -1, -1, Op::kSum, step_},
            Buffer(counts.data(), counts.size() * sizeof(float)));
  drift_.heed_samples();
  const float active = counts.back();
  counts.pop_back();
  if (std::all_of(counts.begin(), counts.end(), [](float count) { return count == 0; })) return;
  drift_.compare(step_, constants);
  for (size_t i = 0; i < counts.size(); ++i) {
    if (counts[i] == 0 || counts[i] == active) continue;
    drift_.report(step_, first_snapshot + i,
                  text("has been set on only ", counts[i], " of ", active, " ranks"));
  }
  were_set_.assign(counts.size(), 0);
}

void Replica::end_local_step(const Tensor& counter, const Schedule& schedule,
                             std::vector<Tensor> parameters, std::vector<Tensor> constants) {
  const int64_t steps = step_, past_warm_up = steps - schedule.begin_step;
  engine_->set_count(counter, steps);
  const LocalState state = local_state(std::move(parameters));
  const auto close = [&] {
    note_parameters(state.parameters);
    close_step();
  };
  if (!schedule.meets_after(steps)) return close();
  if (join_) join_->begin_round(true, 1);
  try {
    compare_starts(std::move(constants));
  } catch (const CommunicationError&) {
    close();  // nothing has been averaged, so a broadcast can mend the drift
    throw;
  }
  const bool is_packed = warmup_steps_ && past_warm_up > 0 && steps > *warmup_steps_;
  const Call call = call_in_step(Call::Kind::kMeeting);
  if (join_) join_->announce({Join::Notice::What::kMeeting, call});
  engine_->meet(call, state, past_warm_up > 0 ? schedule.outer : OuterOptimizer(), is_packed);
  close();
}

}  // namespace pdc
