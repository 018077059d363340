// The updates of core/training/own_update.h, before and after the codec. In float32 or float64.
#pragma once

#include "core/training/refresh.h"
#include "cuda/kernels/state.h"

namespace pdc::gpu {

struct OwnStep {
  DType dtype;
  UpdateRule rule;
  char *sent, *parameter, *first, *second;
  size_t count;
  Scalar rate;
  // Only with Adam.
  Scalar first_power, second_power;
  const double* sum_of_seconds;
  int replicas;
  char* is_stale;
};

// `sent` has the exact mean of the gradients.
struct RefreshStep : OwnStep {
  Refresh refresh;
  const double* sum_of_squares;
};

// Sets each one's `is_stale`.
void find_stale(cudaStream_t stream, const std::vector<OwnStep>& all);
void refresh_seconds(cudaStream_t stream, const std::vector<RefreshStep>& all);

// Turns gradients into what is to be sent. The first step is the one after `warmup_steps`.
void prepare_own_steps(cudaStream_t stream, const std::vector<OwnStep>& all, const int64_t* steps,
                       int64_t warmup_steps);
void take_own_steps(cudaStream_t stream, const std::vector<OwnStep>& all);

}  // namespace pdc::gpu
