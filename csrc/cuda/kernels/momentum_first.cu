#include "cuda/kernels/lanes.h"
#include "cuda/kernels/momentum_first.h"

namespace pdc::gpu {
namespace {

template <typename T>
__device__ FrozenAdam<T> frozen_adam(const MomentumStep& step) {
  return {step.rule.momentum,
          step.rule.beta2,
          step.rule.epsilon,
          step.second_power.get(),
          *step.sum_of_seconds / step.count,
          step.replicas};
}

template <typename T>
struct FindStaleIn : ByItem<kWarp> {
  __device__ void operator()(const MomentumStep& step, size_t) const {
    const FrozenAdam<T> adam = frozen_adam<T>(step);
    const StaleSample sample(step.count);
    uint32_t at_limit = 0;
    for (size_t i = lane_number() * sample.stride; i < step.count; i += kWarp * sample.stride) {
      at_limit += adam.was_at_limit(reinterpret_cast<const T*>(step.first)[i],
                                    reinterpret_cast<const T*>(step.second)[i]);
    }
    at_limit = warp_sum(at_limit);
    if (lane_number() == 0) *step.is_stale = sample.is_stale(at_limit);
  }
};

template <typename T>
struct RefreshSecondsIn : ByLane {
  __device__ void operator()(const RefreshStep& step, size_t begin) const {
    const Lane lane(begin, step.count);
    const Eight<T> mean = lane.load<T>(step.sent);
    Eight<T> second = lane.load<T>(step.second);
    const FrozenAdam<T> adam = frozen_adam<T>(step);
    const double mean_square = *step.sum_of_squares / step.count;
    each([&](int k) { second[k] = adam.refreshed(second[k], mean[k], step.refresh, mean_square); });
    lane.store(step.second, second);
  }
};

template <typename T>
struct PrepareStepIn : ByLane {
  const int64_t* steps;
  int64_t warmup_steps;

  __device__ void operator()(const MomentumStep& step, size_t begin) const {
    const Lane lane(begin, step.count);
    Eight<T> sent = lane.load<T>(step.sent);
    if (step.rule.kind == MomentumRule::Kind::kFrozenAdam) {
      const Eight<T> first = lane.load<T>(step.first), second = lane.load<T>(step.second);
      const FrozenAdam<T> adam = frozen_adam<T>(step);
      each([&](int k) { sent[k] = adam.step_to_send(sent[k], first[k], second[k]); });
    } else {
      const auto add = [&](T factor, const char* all) {
        if (factor == 0) return;
        const Eight<T> values = lane.load<T>(all);
        each([&](int k) { sent[k] += factor * values[k]; });
      };
      add(step.rule.decay, step.parameter);
      if (step.rule.kind == MomentumRule::Kind::kMomentum || *steps == warmup_steps) {
        add(step.rule.momentum, step.first);
      }
    }
    lane.store(step.sent, sent);
  }
};

template <typename T>
struct TakeStepIn : ByLane {
  __device__ void operator()(const MomentumStep& step, size_t begin) const {
    const Lane lane(begin, step.count);
    const Eight<T> mean = lane.load<T>(step.sent);
    Eight<T> parameter = lane.load<T>(step.parameter), first = mean;
    const double rate = step.rate.get();
    if (step.rule.kind == MomentumRule::Kind::kFrozenAdam) {
      const Eight<T> second = lane.load<T>(step.second);
      const FrozenAdam<T> adam = frozen_adam<T>(step);
      const T kept = 1 - rate * step.rule.decay, length = rate / (1 - step.first_power.get());
      each([&](int k) { adam.take(mean[k], second[k], kept, length, first[k], parameter[k]); });
    } else {
      each([&](int k) { parameter[k] -= static_cast<T>(rate) * mean[k]; });
    }
    lane.store(step.parameter, parameter);
    if (step.rule.kind != MomentumRule::Kind::kCodecMomentum) lane.store(step.first, first);
  }
};

// The plan has refused half floats, so they need no kernels of their own.
template <typename T>
using FindStale = FindStaleIn<Wide<T>>;
template <typename T>
using RefreshSeconds = RefreshSecondsIn<Wide<T>>;
template <typename T>
using PrepareStep = PrepareStepIn<Wide<T>>;
template <typename T>
using TakeStep = TakeStepIn<Wide<T>>;

}  // namespace

void find_stale(cudaStream_t stream, const std::vector<MomentumStep>& all) {
  launch_by_dtype<FindStale>(stream, all);
}

void refresh_seconds(cudaStream_t stream, const std::vector<RefreshStep>& all) {
  launch_by_dtype<RefreshSeconds>(stream, all);
}

void prepare_momentum_steps(cudaStream_t stream, const std::vector<MomentumStep>& all,
                            const int64_t* steps, int64_t warmup_steps) {
  launch_by_dtype<PrepareStep>(stream, all, steps, warmup_steps);
}

void take_momentum_steps(cudaStream_t stream, const std::vector<MomentumStep>& all) {
  launch_by_dtype<TakeStep>(stream, all);
}

}  // namespace pdc::gpu
