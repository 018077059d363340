// Each replica updates alone, and now and then an outer optimizer takes their mean change.
//
// A parameter that the script sets between two steps starts anew: its snapshot is taken again and
// its velocity cleared, so that no average takes the change for training.
#include <deque>

#include "core/replica/replica.h"

namespace pdc {
namespace {

// The deltas pass in a few slices, so they need no memory that grows with the model, and one is
// computed or applied while the next travels.
constexpr size_t kSlicesUnderWay = 3;
constexpr DType kFloatTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                 DType::kFloat64};

void add_part(OuterOperands& to, const OuterOperands& from, size_t i, size_t first, size_t count) {
  to.parameters.push_back(from.parameters[i].part(first, count));
  to.snapshots.push_back(from.snapshots[i].part(first, count));
  if (!from.velocities.empty()) to.velocities.push_back(from.velocities[i].part(first, count));
}

// The values of one dtype, in slices of up to so many.
std::vector<OuterOperands> slices_of(const OuterOperands& all, DType dtype, size_t most) {
  std::vector<OuterOperands> slices;
  size_t room = 0;
  for (size_t i = 0; i < all.parameters.size(); ++i) {
    const size_t count = all.parameters[i].dtype == dtype ? all.parameters[i].count() : 0;
    for (size_t done = 0, taken; done < count; done += taken, room -= taken) {
      if (room == 0) slices.emplace_back(), room = most;
      add_part(slices.back(), all, i, done, taken = std::min(room, count - done));
    }
  }
  return slices;
}

// A step's operands are the parameters, and then the constants.
class LocalSgd : public Algorithm {
 public:
  LocalSgd(Replica& replica, const Spec& spec)
      : Algorithm(replica, spec),
        k_steps_(spec["k_steps"].whole()),
        begin_step_(spec["begin_step"].whole()),
        outer_{spec["outer_lr"].number(), spec["outer_momentum"].number()},
        watched_(spec["watched"].items().size()) {
    serve("keep_snapshots", &LocalSgd::keep_snapshots);
    serve("note_set_parameters", &LocalSgd::note_set_parameters);
    serve("accept_parameters", &LocalSgd::accept_parameters);
    serve("begin_local_step", &LocalSgd::begin_step);
    serve("end_local_step", &LocalSgd::end_step);
    serve("finish_local_join", &LocalSgd::finish_join);
  }

  // A sample could miss the change, and reading all values in every step would take too long.
  void expect_changes() override {
    if (extent_ == Device::Extent::kSample) note(left_, Device::Extent::kWhole);
  }

 private:
  struct Deltas {
    Tensor whole;
    Tensors parts;
    Group::Ticket ticket;
  };

  // Paddle prints every operand of a program at every step, so the snapshots, and then any
  // velocities, are handed over just once. The parameters equal the snapshots.
  void keep_snapshots(Operands& kept) {
    const size_t parameters = kept.size() / (outer_.momentum != 0 ? 2 : 1);
    snapshots_ = kept.slice(0, parameters);
    velocities_ = kept.slice(parameters, kept.size());
    device_.require_near(snapshots_);
    accept(snapshots_);
  }

  void note_set_parameters(Operands& parameters) {
    steps_.require_closed();
    restart_set_parameters(state_of(parameters));
  }

  // The change was ours.
  void accept_parameters(Operands& parameters) {
    steps_.require_closed();
    accept(parameters.all());
  }

  void begin_step(Operands& operands) {
    steps_.open();
    // Replicas have different numbers of those, but must compare in the same steps.
    if (rounds_.mode() != Rounds::Mode::kApart) drift_.count_step();
    restart_set_parameters(state_of(operands));
    steps_.set_count(steps_.count() + 1);
  }

  void end_step(Operands& operands) {
    const OuterOperands state = state_of(operands);
    const auto close = [&] {
      note(state.parameters, usual_extent());
      steps_.close();
    };
    if (!averages()) return close();
    join_.begin_round(1);
    rounds_.begin(steps_.count());
    try {
      compare_starts(operands.slice(snapshots_.size(), operands.size()));
    } catch (const CommunicationError&) {
      close();  // nothing has been averaged, so a broadcast can mend the drift
      throw;
    }
    const Call call = steps_.call(Call::Kind::kParameterAverage);
    join_.announce(call);
    const int64_t step = steps_.count();
    if (step <= begin_step_) {
      average(call, state, {});
    } else if (compressor_ && step > compressor_->setup().warmup_steps) {
      average_through_codec(call, state);
    } else {
      average(call, state, outer_);
    }
    close();
  }

  // In the constants' place it has all other variables that the ranks leave with alike.
  void finish_join(Operands& operands) {
    steps_.require_closed();
    const OuterOperands state = state_of(operands);
    restart_set_parameters(state);
    const int runs = join_.serve(
        !averages(), [&](const Call& call) { average(call, state, {}); },
        [](const Call&, const Tensor&) { return 0.0; });
    // Steps since the last average count on whichever ranks took them.
    if (join_.runs_in_round() > 0) average_last_steps(state.parameters, runs > 0);
    Tensors variables = operands.all();
    variables.insert(variables.end(), snapshots_.begin(), snapshots_.end());
    variables.insert(variables.end(), velocities_.begin(), velocities_.end());
    leave_join(variables);
    accept(state.parameters);
  }

  void average_last_steps(const Tensors& parameters, bool has_any) {
    std::vector<uint64_t> starts = device_.checksums(snapshots_, Device::Extent::kWhole);
    starts.push_back(has_any);
    const size_t bytes = starts.size() * sizeof(uint64_t);
    const std::string all = host_.team().gather_from_ranks(
        {Call::Kind::kJoin}, {reinterpret_cast<char*>(starts.data()), bytes});
    std::vector<uint64_t> first;
    for (size_t at = 0; at < all.size(); at += bytes) {
      std::memcpy(starts.data(), &all[at], bytes);
      if (!starts.back()) continue;
      if (first.empty()) first = starts;
      if (first == starts) continue;
      const size_t odd =
          std::mismatch(first.begin(), first.end(), starts.begin()).first - first.begin();
      drift_.report(steps_.count() + 1, watched_ - snapshots_.size() + odd,
                    "has been set on only some ranks, inside join()");
    }
    for (const auto& [dtype, buffer] : buffers_by_dtype(parameters)) {
      const auto clear = [](char* data, size_t, size_t bytes) { std::fill_n(data, bytes, 0); };
      has_any ? join_.weigh(dtype, buffer) : buffer.for_each({0, buffer.bytes()}, clear);
      join_.run({Call::Kind::kJoin, dtype, -1, -1, Op::kSum}, buffer);
    }
  }

  // Whether the present step ends in an average.
  bool averages() const {
    if (rounds_.mode() != Rounds::Mode::kUsual) return rounds_.mode() == Rounds::Mode::kOverdue;
    const int64_t past_warm_up = steps_.count() - begin_step_;
    return past_warm_up <= 0 || past_warm_up % k_steps_ == 0;
  }

  OuterOperands state_of(const Operands& operands) const {
    OuterOperands state{operands.slice(0, snapshots_.size()), snapshots_, velocities_};
    for (size_t i = 0; i < snapshots_.size(); ++i) {
      const Tensor &parameter = state.parameters[i], &snapshot = snapshots_[i];
      require_declared_size(parameter.bytes == snapshot.bytes && parameter.dtype == snapshot.dtype);
    }
    device_.require_near(state.parameters);
    return state;
  }

  // An outer optimizer would enlarge a change that comes unannounced, as through a NumPy view.
  Device::Extent usual_extent() const {
    const bool is_plain = outer_.rate == 1 && outer_.momentum == 0;
    return is_plain ? Device::Extent::kSample : Device::Extent::kWhole;
  }

  void note(const Tensors& parameters, Device::Extent extent) {
    as_left_ = device_.checksums(parameters, extent_ = extent);
    left_ = parameters;
  }

  void accept(const Tensors& parameters) {
    note(parameters, usual_extent());
    were_set_.assign(parameters.size(), 0);
  }

  void restart_set_parameters(const OuterOperands& state) {
    const std::vector<uint64_t> before = as_left_;
    note(state.parameters, extent_);
    // Not in the startup program, because users load weights after that.
    if (steps_.count() == 0) return device_.copy(state.parameters, snapshots_);
    OuterOperands set;
    for (size_t i = 0; i < as_left_.size(); ++i) {
      if (as_left_[i] == before.at(i)) continue;
      were_set_[i] = 1;
      add_part(set, state, i, 0, snapshots_[i].count());
    }
    if (set.parameters.empty()) return;
    device_.copy(set.parameters, set.snapshots);
    device_.on_host(set.velocities, [](const Tensors& velocities) {
      for (const Tensor& each : velocities) std::fill_n(each.data, each.bytes, 0);
      return true;
    });
  }

  // The parameters differ by now, but where they started from must not.
  void compare_starts(Tensors watched) {
    if (host_.replicas() == 1) return;
    const uint64_t step = steps_.count();
    watched.insert(watched.end(), snapshots_.begin(), snapshots_.end());
    if (!drift_.compare_if_due(step, watched)) drift_.offer_sample(step, watched);
    std::vector<float> counts = were_set_;
    counts.push_back(1);  // of the replicas that have not run out inside join()
    host_.run({Call::Kind::kDriftCheck, DType::kFloat32, -1, -1, Op::kSum, step},
              Buffer(counts.data(), counts.size() * sizeof(float)));
    drift_.heed_samples();
    const float active = counts.back();
    counts.pop_back();
    if (std::all_of(counts.begin(), counts.end(), [](float count) { return count == 0; })) return;
    drift_.compare(step, watched);
    for (size_t i = 0; i < counts.size(); ++i) {
      if (counts[i] == 0 || counts[i] == active) continue;
      drift_.report(step, watched_ - snapshots_.size() + i,
                    text("has been set on only ", counts[i], " of ", active, " ranks"));
    }
    were_set_.assign(counts.size(), 0);
  }

  // Not in the parameters' own memory: if a rank fails meanwhile, they must still be whole.
  Deltas measure(const OuterOperands& state, DType dtype) {
    const size_t unit = divide_up(device_.traits().alignment, size_of(dtype));
    std::vector<size_t> firsts{0};
    for (const Tensor& each : state.parameters) {
      firsts.push_back(firsts.back() + divide_up(each.count(), unit) * unit);
    }
    Deltas deltas{device_.scratch(firsts.back() * size_of(dtype), dtype), {}, 0};
    for (size_t i = 0; i < state.parameters.size(); ++i) {
      deltas.parts.push_back(deltas.whole.part(firsts[i], state.parameters[i].count()));
    }
    device_.measure_deltas(state, deltas.parts);
    return deltas;
  }

  void average(const Call& call, const OuterOperands& state, OuterOptimizer outer) {
    if (rounds_.is_elastic()) return average_all_or_none(call, state, outer);
    for (const DType dtype : kFloatTypes) {
      const auto slices = slices_of(state, dtype, device_.traits().transfer_bytes / size_of(dtype));
      std::deque<Deltas> under_way;
      for (size_t done = 0, next = 0; done < slices.size(); ++done) {
        for (; next < std::min(done + kSlicesUnderWay, slices.size()); ++next) {
          Deltas& deltas = under_way.emplace_back(measure(slices[next], dtype));
          deltas.ticket = group_.all_reduce(call, {deltas.whole}, Group::Waiting::kSoon);
        }
        group_.wait(under_way.front().ticket);
        device_.apply_deltas(slices[done], under_way.front().parts, outer);
        under_way.pop_front();
      }
    }
  }

  // This takes memory for all deltas.
  void average_all_or_none(const Call& call, const OuterOperands& state, OuterOptimizer outer) {
    std::vector<std::pair<OuterOperands, Deltas>> all;
    for (const DType dtype : kFloatTypes) {
      for (const OuterOperands& whole : slices_of(state, dtype, SIZE_MAX)) {
        Deltas& deltas = all.emplace_back(whole, measure(whole, dtype)).second;
        deltas.ticket = group_.all_reduce(call, {deltas.whole}, Group::Waiting::kSoon);
      }
    }
    for (const auto& each : all) group_.wait(each.second.ticket);
    for (const auto& [whole, deltas] : all) device_.apply_deltas(whole, deltas.parts, outer);
  }

  // The deltas of all parameters are the compressor's only bucket.
  void average_through_codec(const Call& call, const OuterOperands& state) {
    const Tensors deltas = measure(state, DType::kFloat32).parts;
    compressor_->start(call, 0, deltas, Group::Waiting::kSoon);
    compressor_->wait(0);
    compressor_->end_step(false);
    device_.apply_deltas(state, deltas, outer_);
  }

  const int64_t k_steps_, begin_step_;
  const OuterOptimizer outer_;
  const size_t watched_;           // the constants and the snapshots
  Tensors snapshots_;              // the parameters as the last average left them
  Tensors velocities_;             // none without momentum
  Tensors left_;                   // the parameters' memory after our last change
  std::vector<uint64_t> as_left_;  // and its checksums
  Device::Extent extent_{};        // of those
  std::vector<float> were_set_;    // 1 for those that the script has set since the last average
};

[[maybe_unused]] const bool kHasLocalSgd = add_algorithm<LocalSgd>("local_sgd");

}  // namespace
}  // namespace pdc
