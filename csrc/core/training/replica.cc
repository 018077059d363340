#include "core/training/replica.h"

#include <numeric>

#include "core/base/error.h"
#include "core/base/hash.h"
#include "core/training/rescaling.h"

namespace pdc {

Replica::Replica(Seat seat, const Options& options)
    : seat_(std::move(seat)),
      engine_(options.make_engine(seat_, options.buckets)),
      drift_(seat_, *engine_, options.watched, options.trained),
      accumulate_steps_(options.accumulate_steps),
      op_(options.sums ? Op::kSum : Op::kMean),
      buckets_(options.buckets) {}

void Replica::fail_for_abandoned_step() {
  seat_.channel().record_failure(text(
      "a transfer was abandoned: step ", step_.load(), " ended in an exception on ",
      seat_.name(seat_.replica()),
      ", so the ranks are no longer in step. Restart the job, or run "
      "the startup program again on every rank and load a checkpoint. If there was no exception, "
      "several threads ran the program in one scope: train with MultiThread and Replicas."));
}

void Replica::report_abandoned_step() {
  if (step_is_open_) fail_for_abandoned_step();
}

void Replica::require_no_open_step() {
  report_abandoned_step();
  seat_.channel().check_usable();
  seat_.channel().heed_interrupts();
}

void Replica::open_step() {
  if (step_is_open_.exchange(true)) fail_for_abandoned_step();
  seat_.channel().check_usable();
  seat_.channel().heed_interrupts();
  if (seat_.recorder()) step_began_ = Timeline::now();
  engine_->connect();
}

void Replica::close_step() {
  step_is_open_ = false;
  if (join_) join_->end_round();
  if (Recorder* const recorder = seat_.recorder()) recorder->step(step_, step_began_);
}

Call Replica::call_in_step(Call::Kind kind, int bucket) const {
  Call call;
  call.kind = kind;
  call.bucket = bucket;
  call.op = op_;
  call.step = step_;
  return call;
}

void Replica::broadcast(const std::vector<Tensor>& variables, int root_rank) {
  require_no_open_step();
  const Call call{Call::Kind::kBroadcast, DType::kByte, seat_.first_of(root_rank)};
  engine_->on_host(variables, [&](const auto& values) {
    seat_.run(call, buffer_over(values));
    return seat_.replica() != call.root;
  });
  drift_.restart();
}

void Replica::average(const std::vector<Tensor>& variables) {
  require_no_open_step();
  engine_->on_host(variables, [&](const auto& values) {
    for (const auto& [dtype, buffer] : buffers_by_dtype(values)) {
      seat_.run({Call::Kind::kSynchronize, dtype}, buffer);
    }
    return true;
  });
}

void Replica::compress(const Compressor::Options& options, Tensor steps, Tensor state,
                       std::vector<std::vector<UpdateRule>> rules) {
  // Our own update gives the codec gradients that have been unscaled.
  if (state.bytes > 0 && rules.empty()) {
    rescale_residuals_ = [this, buckets = options.buckets, steps, state](double factor) {
      Tensor copy = state;
      copy.bytes /= 2;
      engine_->on_host({steps}, [&](const std::vector<Tensor>& count) {
        copy.data += *count[0].values<int64_t>() % 2 * copy.bytes;
        return false;
      });
      engine_->on_host({copy}, [&](const std::vector<Tensor>& values) {
        rescale_codec_state(buckets, values[0], factor);
        return true;
      });
    };
  }
  engine_->compress(options, std::move(steps), std::move(state), rules);
  warmup_steps_ = options.warmup_steps;
  rules_ = std::move(rules);
}

std::string Replica::gather_from_ranks(Call::Kind kind, std::string own) {
  require_no_open_step();
  engine_->finish();  // a checkpoint must not have the results of a transfer that has failed
  return seat_.team().gather_from_ranks({kind}, std::move(own));
}

void Replica::resume(uint64_t steps, const std::vector<std::string_view>& sums) {
  step_ = steps;
  engine_->forget_counts();
  for (int i = 0; i < buckets_; ++i) {
    seat_.failing_all([&] { engine_->set_sums(i, sums.empty() ? "" : sums.at(i)); });
  }
  tables_.clear();
  drift_.restart();
}

void Replica::check_drift(uint64_t step, const std::vector<Tensor>& watched) {
  if (seat_.replicas() == 1 || drift_.compare_if_due(step, watched)) return;
  drift_.offer_sample(step, watched);
  // A step that has used up its sums or a momentum could not be taken back, and a device's
  // transfers carry no calls. So those ask now, and all others with their first transfer.
  if (accumulate_steps_ == 1 && rules_.empty() && device() == Tensor::kHost) return;
  seat_.run({Call::Kind::kDriftCheck, DType::kByte, -1, -1, Op::kSum, step}, {});
  drift_.heed_samples();
}

void Replica::heed_samples() {
  try {
    drift_.heed_samples();
  } catch (const CommunicationError&) {
    // Nothing has been updated. With the step taken back, a broadcast can mend the drift.
    for (int bucket : std::exchange(under_way_, {})) finish_transfer(bucket);
    if (compresses()) engine_->end_packed_step(true);
    is_spoiled_ = has_overflowed_ = false;
    close_step();
    --step_;
    throw;
  }
}

void Replica::settle(const Call& call, const std::vector<Tensor>& watched,
                     const std::vector<Tensor>& state) {
  // The step makes the parameters equal again, so a change to any value must show before it.
  const auto extent = seat_.replicas() > 1 ? Engine::Extent::kWhole : Engine::Extent::kSample;
  const std::vector<uint64_t> sums = engine_->checksums(watched, extent);
  const uint64_t all = std::accumulate(sums.begin(), sums.end(), uint64_t{0}, mix);
  engine_->on_host(state, [&](const std::vector<Tensor>& values) {
    sharded_->settle(call, values, all, [&] { drift_.compare(call.step, watched); });
    return false;
  });
}

void Replica::zero_sums() {
  for (int i = 0; i < buckets_; ++i) {
    seat_.failing_all([&] { engine_->set_sums(i, std::string(engine_->sums(i).size(), 0)); });
  }
  tables_.clear();
}

void Replica::begin_step(const std::vector<Tensor>& watched, const std::vector<Tensor>& state) {
  open_step();
  // Runs that only accumulate send nothing, so the check comes with those that update.
  if (const uint64_t step = step_ + 1; step % accumulate_steps_ == 0) {
    drift_.count_step();
    if (join_) join_->begin_round(true, accumulate_steps_);
    try {
      if (sharded_) {
        drift_.compare_if_due(step, watched);
        settle({Call::Kind::kDriftCheck, DType::kByte, -1, -1, Op::kMean, step}, watched, state);
      } else {
        check_drift(step, watched);
      }
    } catch (const CommunicationError& error) {
      close_step();  // nothing is under way, so a broadcast can mend a drift
      if (accumulate_steps_ == 1) throw;
      seat_.channel().check_usable();
      zero_sums();
      throw CommunicationError(text(error.what(), " The earlier runs of this update may have used",
                                    " the wrong weights, so their gradients now count as zeros."));
    }
  }
  ++step_;
}

void Replica::follow_loss_scale(const Tensor& scale, const Tensor& unit,
                                const std::vector<DType>& dtypes) {
  double factor = 1;
  engine_->on_host({scale, unit}, [&](const std::vector<Tensor>& values) {
    const double now = scalar_in(values[0]), before = scalar_in(values[1]);
    // No gradient of any use comes of such a scale, and there would be no way back from it.
    if (now == before || now == 0 || !std::isfinite(now)) return false;
    if (before != 0) factor = now / before;
    set_scalar(values[1], now);
    return true;
  });
  if (factor == 1) return;
  if (rescale_residuals_) rescale_residuals_(factor);
  for (int i = 0; (step_ - 1) % accumulate_steps_ != 0 && i < buckets_; ++i) {
    seat_.failing_all([&] {
      std::string sums = engine_->sums(i);
      rescale_sums(sums, dtypes.at(i), factor);
      engine_->set_sums(i, sums);
    });
  }
}

Team::Waiting Replica::waiting_for(int bucket) const {
  return bucket + 1 == buckets_ ? Team::Waiting::kSoon : Team::Waiting::kLater;
}

void Replica::start(int index, std::vector<Tensor> gradients) {
  if (!update_is_due()) {
    if (sharded_ && sharded_->scatters(index)) sharded_->hold(index, gradients);
    return seat_.failing_all([&] { engine_->add_to_sums(index, gradients); });
  }
  if (accumulate_steps_ > 1)
    seat_.failing_all([&] { engine_->finish_sums(index, gradients, accumulate_steps_); });
  if (runs_own_update()) return;

  Call call = call_in_step(Call::Kind::kAllReduce, index);
  if (sharded_ && sharded_->scatters(index)) {
    return sharded_->start(call, std::move(gradients), waiting_for(index));
  }
  under_way_.insert(index);
  if (compresses()) return engine_->start_packed(call, std::move(gradients), waiting_for(index));
  call.dtype = gradients.front().dtype;
  engine_->start(call, std::move(gradients), waiting_for(index));
}

void Replica::finish_transfer(int index) {
  compresses() ? engine_->wait_packed(index) : engine_->wait(index);
}

void Replica::wait(int index) {
  if (!runs_optimizer()) return;
  under_way_.erase(index);
  finish_transfer(index);
  heed_samples();
}

void Replica::share_overflow(const Tensor& has_overflowed) {
  engine_->on_host({has_overflowed}, [&](const std::vector<Tensor>& values) {
    bool& verdict = *values[0].values<bool>();
    if (runs_own_update()) {
      float flag = verdict;
      Call call = call_in_step(Call::Kind::kAllReduce);
      call.dtype = DType::kFloat32;
      seat_.run(call, Buffer(&flag, sizeof flag));
      verdict = flag > 0;
    }
    has_overflowed_ |= verdict;
    return verdict;
  });
}

void Replica::start_update(int index, std::vector<Tensor> gradients,
                           const std::vector<Tensor>& operands) {
  if (!runs_own_update() || has_overflowed_) return;
  engine_->start_update(call_in_step(Call::Kind::kAllReduce, index), std::move(gradients), operands,
                        waiting_for(index));
}

void Replica::finish_update(int index, const std::vector<Tensor>& operands) {
  if (!runs_own_update() || has_overflowed_) return;
  engine_->finish_update(index, operands);
}

void Replica::shard(const ShardedUpdate::Options& options) {
  seat_.failing_all([&] { sharded_ = engine_->shard(options, accumulate_steps_ > 1); });
}

void Replica::settle_shards(const std::vector<Tensor>& state, int root) {
  require_no_open_step();
  if (root >= 0) {
    engine_->on_host(state, [&](const auto& values) {
      std::vector<Tensor> shared = values;
      sharded().share_whole({Call::Kind::kBroadcast, DType::kByte, root}, shared);
      settle({Call::Kind::kSynchronize}, {}, shared);
      return false;
    });
  } else {
    settle({Call::Kind::kSaveCheckpoint}, {}, state);
  }
}

void Replica::share_norms(const std::vector<int>& parameters, const std::vector<Tensor>& norms) {
  Call call = call_in_step(Call::Kind::kAllReduce);
  call.dtype = DType::kFloat64;
  call.op = Op::kSum;
  sharded().share_norms(update_is_due() ? std::optional(call) : std::nullopt, parameters, norms);
}

void Replica::update_shards(const std::vector<Tensor>& operands) {
  if (!update_is_due()) return sharded().let_go();
  seat_.failing_all([&] { sharded().finish(call_in_step(Call::Kind::kAllGather), operands); });
}

void Replica::end_step() {
  is_spoiled_ |= std::exchange(has_overflowed_, false);
  if (warmup_steps_ && update_is_due()) engine_->end_packed_step(std::exchange(is_spoiled_, false));
  close_step();
}

Call Replica::call_for_rows(uint64_t step) const {
  return {Call::Kind::kAllReduce, DType::kByte, -1, -1, op_, step};
}

double Replica::share_of_a_run() {
  if (join_) return 1.0 / join_->runs_in_round();
  return call_for_rows(0).share_of(seat_.replicas()) / accumulate_steps_;
}

std::vector<Tensor> Replica::gather_rows(int table, const std::vector<Tensor>& rows) {
  tables_[table].add(rows);
  if (!update_is_due()) return rows;
  if (join_) join_->announce({Join::Notice::What::kRows, call_in_step(Call::Kind::kJoin, table)});
  const std::vector<Tensor> all =
      tables_[table].gather(seat_, call_for_rows(step_), share_of_a_run());
  heed_samples();
  for (size_t i = 1; compresses() && i < all.size(); i += 2) {
    with_float_type(all[i].dtype, [&](auto type) {
      is_spoiled_ |= !are_finite(all[i].values<decltype(type)>(), all[i].count());
    });
  }
  return all;
}

void Replica::gather_turns(const std::vector<Tensor>& gradients) {
  engine_->on_host(gradients, [&](const auto& values) {
    turns_.gather(seat_, call_in_step(Call::Kind::kAllGather), values);
    return false;
  });
  heed_samples();
}

void Replica::take_turn(int turn, const std::vector<Tensor>& gradients) {
  engine_->on_host(gradients, [&](const auto& values) {
    turns_.take(turn, values);
    return true;
  });
}

}  // namespace pdc
