#include "core/algorithms/grad_all_reduce/grad_all_reduce.h"

#include <numeric>

namespace pdc {

GradAllReduce::GradAllReduce(Replica& replica, const Spec& spec, bool asks_for_weights)
    : Algorithm(replica, spec),
      accumulate_steps_(spec["accumulate_steps"].whole()),
      op_(spec["adds_up"].is_true() ? Op::kSum : Op::kMean),
      // A codec needs its share before it encodes.
      weights_(host_, spec,
               asks_for_weights || !spec["packing"].is_none() || !group_.takes_weights()),
      batch_norms_(host_, steps_, spec["batch_norms"]),
      table_rows_(spec["tables"]) {
  for (const Spec& bucket : spec["buckets"].items()) {
    buckets_.push_back({bucket["dtype"].dtype(), device_.make_accumulator()});
  }
  serve("begin_step", &GradAllReduce::begin_step);
  serve("weigh", &GradAllReduce::weigh);
  serve("seed", &GradAllReduce::seed);
  serve("clear_if_no_data", &GradAllReduce::clear_if_no_data);
  serve("statistics_start", batch_norms_, &BatchNorms::start);
  serve("statistics_finish", batch_norms_, &BatchNorms::finish);
  serve("channel_sums_start", batch_norms_, &BatchNorms::start_gradient);
  serve("channel_sums_finish", batch_norms_, &BatchNorms::finish_gradient);
  serve("follow_loss_scale", &GradAllReduce::follow_loss_scale);
  serve("all_reduce_start", &GradAllReduce::start);
  serve("all_reduce_wait", &GradAllReduce::wait);
  serve("all_reduce_wait_lazily", &GradAllReduce::wait_lazily);
  serve("note_rows", table_rows_, &TableRows::note);
  serve("find_rows", table_rows_, &TableRows::find);
  serve("gather_rows", &GradAllReduce::gather_rows);
  serve("end_step", &GradAllReduce::end_step);
  serve("finish_step", &GradAllReduce::finish_step);
  serve("finish_join", &GradAllReduce::finish_join);
}

std::string GradAllReduce::sums(int bucket) {
  const bool is_past_last = static_cast<size_t>(bucket) == buckets_.size();
  return is_past_last ? weights_.state() : buckets_.at(bucket).accumulator->sums();
}

void GradAllReduce::change_sums(const std::function<std::string(int)>& new_sums) {
  for (size_t i = 0; i < buckets_.size(); ++i) {
    host_.failing_all([&] { buckets_[i].accumulator->set_sums(new_sums(i)); });
  }
}

void GradAllReduce::resume(const std::vector<std::string_view>& sums) {
  Algorithm::resume(sums);
  change_sums([&](int bucket) { return std::string(sums.empty() ? "" : sums.at(bucket)); });
  if (!sums.empty()) table_rows_.note_all();
  weights_.resume(sums.size() > buckets_.size() ? sums.back() : "",
                  steps_.count() % accumulate_steps_);
  for (auto& table : tables_) table.second.discard();
}

void GradAllReduce::begin_step(Operands& watched) {
  steps_.open();
  const uint64_t step = steps_.count() + 1;
  // Runs that only accumulate send nothing, so the check comes with those that update.
  if (step % accumulate_steps_ == 0) {
    drift_.count_step();
    join_.begin_round(accumulate_steps_);
    rounds_.begin(step);
    try {
      check_drift(step, watched);
    } catch (const CommunicationError& error) {
      steps_.close();  // nothing is under way, so a broadcast can mend a drift
      if (accumulate_steps_ == 1) throw;
      host_.channel().check_usable();
      change_sums([&](int bucket) { return std::string(sums(bucket).size(), 0); });
      for (auto& table : tables_) table.second.discard();
      weights_.resume("", 0);
      throw CommunicationError(text(error.what(), " The earlier runs of this update may have used",
                                    " the wrong weights, so they are left out of it."));
    }
  }
  steps_.set_count(step);
  watched.reuse_memory();
  if (!weights_.are_counted()) note_weight(weights_.number());
}

void GradAllReduce::note_weight(double count) {
  weights_.note(count, is_due(), call_for(Call::Kind::kWeights));
}

void GradAllReduce::weigh(Operands& operands, bool has_value, bool has_size) {
  const auto elements = [&](size_t i) {
    const std::vector<int64_t> shape = operands.shape_of(i);
    return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  };
  double count = has_size ? elements(has_value) : 1;
  if (has_value && elements(0) != 1) {
    host_.channel().fail(text("weight must be one number, but on ", host_.name(host_.replica()),
                              " it has ", elements(0), ". Pass its sum to transpile()."));
  }
  if (has_value) {
    device_.on_host(operands.slice(0, 1), [&](const Tensors& value) {
      // The mean of no values is NaN.
      count = count == 0 ? 0 : count * scalar_in(value[0]);
      return false;
    });
  }
  note_weight(count);
}

void GradAllReduce::clear_if_no_data(Operands& gradients) {
  if (weights_.seed() == 0) device_.scale(gradients.all(), 0);
}

void GradAllReduce::end_update() {
  bool were_unequal = host_.thread() == 0 && host_.team().take_unequal_weights();
  for (const auto& table : tables_) were_unequal |= table.second.had_unequal_weights();
  // There, a rank that has run out makes them so.
  weights_.end_update(were_unequal && !join_.is_open());
}

void GradAllReduce::check_drift(uint64_t step, Operands& watched) {
  const Tensors variables = watched.all();
  if (host_.replicas() == 1 || drift_.compare_if_due(step, variables)) return;
  drift_.offer_sample(step, variables);
  // A step that has used up its sums or a momentum could not be taken back, and a device's
  // transfers carry no calls. So those ask now, and all others with their first transfer.
  if (accumulate_steps_ == 1 && !has_own_update() && device_.is_cpu()) return;
  host_.run({Call::Kind::kDriftCheck, DType::kByte, -1, -1, Op::kSum, step}, {});
  drift_.heed_samples();
}

void GradAllReduce::heed_samples() {
  try {
    drift_.heed_samples();
  } catch (const CommunicationError&) {
    // Nothing has been updated. With the step taken back, a broadcast can mend the drift.
    for (int bucket : std::exchange(under_way_, {})) finish_transfer(bucket);
    if (compresses()) compressor_->end_step(true);
    is_spoiled_ = false;
    end_update();
    steps_.close();
    steps_.set_count(steps_.count() - 1);
    throw;
  }
}

bool GradAllReduce::accumulate(int bucket, const Tensors& gradients) {
  if (accumulate_steps_ > 1) {
    Accumulator& sums = *buckets_.at(bucket).accumulator;
    host_.failing_all([&] {
      if (is_due()) return sums.finish(gradients, weights_.factor(), weights_.total());
      sums.add(gradients, weights_.factor());
    });
  }
  if (is_due() && weights_.asks()) device_.scale(gradients, weights_.share());
  return is_due();
}

void GradAllReduce::start(Operands& gradients, int bucket, bool reuse_memory) {
  send(bucket, gradients.lend(bucket, gradients.size(), reuse_memory));
}

void GradAllReduce::send(int bucket, Tensors gradients) {
  if (!accumulate(bucket, gradients) || replaces_optimizer()) return;
  const Call call = call_for(Call::Kind::kAllReduce, bucket);
  under_way_.insert(bucket);
  if (compresses()) {
    return compressor_->start(call, bucket, std::move(gradients), waiting_for(bucket));
  }
  Group::Ticket& ticket = buckets_[bucket].ticket = send_by_rows(call, gradients, 0);
  if (!ticket)
    ticket = group_.all_reduce(call, std::move(gradients), waiting_for(bucket), weight());
}

Group::Ticket GradAllReduce::send_by_rows(const Call& call, const Tensors& gradients,
                                          size_t stride) {
  std::vector<RowExchange::Table> tables = table_rows_.take(call.bucket);
  buckets_.at(call.bucket).rows.reset();
  // Ranks that have run out inside join() answer only plain collectives.
  if (tables.empty() || !join_.all_are_active()) return 0;
  const auto rows = std::make_shared<RowExchange>(gradients, std::move(tables), weight());
  buckets_.at(call.bucket).rows = rows;
  return RowExchange::start(rows, host_.team(), call, stride, waiting_for(call.bucket));
}

void GradAllReduce::finish_transfer(int bucket) {
  compresses() ? compressor_->wait(bucket) : group_.wait(buckets_.at(bucket).ticket);
}

void GradAllReduce::wait(Operands& gradients, int bucket) {
  if (under_way_.erase(bucket)) {
    finish_transfer(bucket);
    // Any of them might make the run void, so no update may come before the last.
    while (rounds_.is_elastic() && !under_way_.empty()) {
      finish_transfer(under_way_.extract(under_way_.begin()).value());
    }
    heed_samples();
  }
  gradients.take_back(bucket);
}

void GradAllReduce::wait_lazily(Operands& gradients, int bucket) {
  finish_arriving();
  const auto rows = buckets_.at(bucket).rows.lock();
  if (!rows || rounds_.is_elastic() || !under_way_.erase(bucket)) return wait(gradients, bucket);
  host_.wait(rows->first());
  heed_samples();
  arriving_ = bucket;
  gradients.take_back(bucket);
}

size_t GradAllReduce::await(const char* gradient, size_t bytes) {
  const auto rows = arriving_ < 0 ? nullptr : buckets_[arriving_].rows.lock();
  if (const size_t arrived = rows ? rows->await(host_, gradient) : 0) {
    // With no core to spare, each message would otherwise wait for the scheduler's next tick.
    constexpr size_t kBytesBetweenYields = 256 << 10;
    std::this_thread::yield();
    return std::min({arrived, bytes, kBytesBetweenYields});
  }
  finish_arriving();
  return bytes;
}

void GradAllReduce::finish_arriving() {
  if (arriving_ >= 0) finish_transfer(std::exchange(arriving_, -1));
}

Tensors GradAllReduce::gather_table(int table, uint64_t step) {
  const Call call{Call::Kind::kAllReduce, DType::kByte, -1, -1, op_, step};
  const double share =
      weights_.total() > 0 ? call.share_of(host_.replicas()) / weights_.total() : 0;
  return tables_[table].gather(host_, call, share, weights_.own());
}

// A run that only accumulates keeps its own rows.
void GradAllReduce::gather_rows(Operands& operands, int table, int64_t extra_row) {
  Tensors rows = operands.all();
  tables_[table].add(rows, weights_.factor());
  if (is_due()) {
    join_.announce(call_for(Call::Kind::kJoin, table));
    rows = gather_table(table, steps_.count());
    heed_samples();
  }
  for (size_t i = 1; compresses() && i < rows.size(); i += 2) {
    with_float_type(rows[i].dtype, [&](auto type) {
      is_spoiled_ |= !are_finite(rows[i].values<decltype(type)>(), rows[i].count());
    });
  }
  replace_rows(operands, std::move(rows), extra_row);
}

// It reads the parameters, so that it runs only if all their updates have.
void GradAllReduce::end_step(Operands& watched) {
  finish_arriving();
  if (is_due() && drift_.follows_updates()) drift_.note_update(watched.all());
  close_step();
}

// The optimizer is yet to run, so the drift check cannot be shown what it has left.
void GradAllReduce::finish_step(Operands& gradients, int bucket) {
  start(gradients, bucket, false);
  wait(gradients, bucket);
  close_step();
}

void GradAllReduce::close_step() {
  if (is_due() && compressor_) compressor_->end_step(std::exchange(is_spoiled_, false));
  if (is_due()) {
    weights_.share();  // also if no bucket has asked for it
    end_update();
  }
  steps_.close();
}

void GradAllReduce::finish_join(Operands& variables) {
  steps_.require_closed();
  const int runs_left = join_.serve(
      steps_.count() % accumulate_steps_,
      [&](const Call& call) { gather_table(call.bucket, call.step); },
      [&](const Call& call, const Tensor& part) {
        if (weights_.total() == 0) return 0.0;
        buckets_.at(call.bucket).accumulator->finish({part}, 0, weights_.total());
        return weights_.own();
      });
  if (runs_left == 0) end_update();
  leave_join(variables.all());
}

[[maybe_unused]] const bool kHasGradAllReduce = add_algorithm<GradAllReduce>("grad_all_reduce");

}  // namespace pdc
