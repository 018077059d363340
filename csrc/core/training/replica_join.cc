// What a Replica does once it has run out of data inside join().
#include "core/training/replica.h"

namespace pdc {

void Replica::begin_join() {
  require_no_open_step();
  join_.emplace(seat_, accumulate_steps_);
}

void Replica::abandon_join(const std::string& cause) {
  join_.reset();
  seat_.channel().record_failure(text(seat_.name(seat_.replica()), " left join() with ", cause,
                                      ". See its log. Restart the job, or run the startup program "
                                      "again on every rank and load a checkpoint."));
}

void Replica::serve_round(int runs, const LocalState& state) {
  using What = Join::Notice::What;
  for (Join::Notice notice; (notice = join_->announce({})).what != What::kEnd;) {
    const Call& call = notice.call;
    // With runs of its own to give, it does what the active ranks do, and so takes their notices.
    if (notice.what == What::kRows && runs > 0) {
      tables_[call.bucket].gather(seat_, call_for_rows(call.step), share_of_a_run());
    } else if (notice.what == What::kMeeting && runs > 0) {
      engine_->meet(call, state, {}, false);
    } else if (notice.what == What::kCollective) {
      const Tensor part = new_tensor(call.count * size_of(call.dtype), call.dtype);
      std::fill_n(part.data, part.bytes, 0);
      if (call.bucket >= 0 && runs > 0) {
        engine_->finish_sums(call.bucket, {part}, accumulate_steps_);
        join_->weigh(call.dtype, buffer_over({part}));
      }
      join_->run(call, buffer_over({part}));
    }
  }
}

void Replica::finish_join(std::vector<Tensor> variables, const std::optional<LocalRun>& local) {
  require_no_open_step();
  if (!join_) throw CommunicationError("the startup program has run again inside join().");
  if (local) {
    step_ = engine_->count_in(local->steps);
    restart_set_parameters(local->steps, local->parameters);
  }
  const LocalState state = local ? local_state(local->parameters) : LocalState{};
  int runs = local ? !local->schedule.meets_after(step_) : step_ % accumulate_steps_;
  for (;; runs = 0) {
    join_->begin_round(false, runs);
    if (!join_->any_is_active()) break;
    serve_round(runs, state);
  }
  if (local && join_->runs_in_round() > 0) {
    // Steps since the last meeting count on whichever ranks took them.
    for (const auto& [dtype, buffer] : buffers_by_dtype(state.parameters)) {
      const auto clear = [](char* data, size_t, size_t bytes) { std::fill_n(data, bytes, 0); };
      runs > 0 ? join_->weigh(dtype, buffer) : buffer.for_each({0, buffer.bytes()}, clear);
      join_->run({Call::Kind::kJoin, dtype, -1, -1, Op::kSum}, buffer);
    }
  }
  join_.reset();

  std::vector<int64_t> steps(seat_.replicas());
  steps[seat_.replica()] = step_;
  seat_.run({Call::Kind::kJoin, DType::kInt64, -1, -1, Op::kSum},
            Buffer(steps.data(), steps.size() * sizeof(int64_t)));
  const auto last = std::max_element(steps.begin(), steps.end());
  step_ = *last;
  if (local) engine_->set_count(local->steps, *last);
  for (const auto* kept : {&state.snapshots, &state.velocities}) {
    variables.insert(variables.end(), kept->begin(), kept->end());
  }
  broadcast(variables, last - steps.begin());
  if (local) accept_parameters(state.parameters);
}

}  // namespace pdc
