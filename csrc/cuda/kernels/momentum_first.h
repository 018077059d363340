// The updates of core/kernels/momentum_first.h, before and after the codec. In float32 or float64.
#pragma once

#include "core/kernels/momentum_first.h"
#include "cuda/kernels/state.h"

namespace pdc::gpu {

struct MomentumStep {
  DType dtype;
  MomentumRule rule;
  char *sent, *parameter, *first;
  size_t count;
  // But for the rate, only Adam uses the rest.
  const double* sum_of_seconds;
  int replicas;
  char *is_stale, *second = nullptr;
  Scalar first_power = {}, second_power = {}, rate = {};
};

// `sent` has the exact mean of the gradients.
struct RefreshStep : MomentumStep {
  Refresh refresh;
  const double* sum_of_squares;
};

// Sets each one's `is_stale`.
void find_stale(cudaStream_t stream, const std::vector<MomentumStep>& all);
void refresh_seconds(cudaStream_t stream, const std::vector<RefreshStep>& all);

// Turns gradients into what is to be sent. The first step is the one after `warmup_steps`.
void prepare_momentum_steps(cudaStream_t stream, const std::vector<MomentumStep>& all,
                            const int64_t* steps, int64_t warmup_steps);
void take_momentum_steps(cudaStream_t stream, const std::vector<MomentumStep>& all);

}  // namespace pdc::gpu
