// In place of the optimizer's ops: updates each parameter in one pass over memory, on the CPU.
#pragma once

#include "core/replica/replica.h"

namespace pdc {

// As transpiler/rewrite/fused_update.py lists them, parameter by parameter.
struct FusedRules {
  const std::vector<std::string>& names;
  const std::vector<float>& settings;
  const std::vector<int>& places;
};

// `replica` is null for a program that was left as it was.
void update_fused(const FusedRules& rules, const Tensors& operands, Replica* replica);

}  // namespace pdc
