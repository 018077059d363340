// When 1-bit Adam refreshes its second moments. This follows from the count of steps and from the
// optimizer's own state, so all replicas decide alike without asking, and so does a resumed job.
#pragma once

#include "core/kernels/frozen_adam.h"
#include "core/training/own_update.h"

namespace pdc {

// `is_stale` has an entry for each rule.
std::vector<Refresh> refreshes_due(const std::vector<UpdateRule>& rules,
                                   const std::vector<char>& is_stale, UpdateCount count);

std::vector<Tensor> tensors_to_refresh(const std::vector<Refresh>& refreshes,
                                       const std::vector<Tensor>& all);

}  // namespace pdc
