// What the ops of a transpiled program have in common.
#pragma once

#include <clocale>
#include <cstdlib>

#include "core/training/handles.h"
#include "gradient_memory.h"
#include "op_tools.h"

namespace pdc {

template <typename Body>
auto with_replica(const paddle::Tensor& handle, Body body) {
  return reporting([&] { return body(*find_replica(number_in(handle))); });
}

inline std::vector<Tensor> tensors_for(const Replica& replica,
                                       const std::vector<paddle::Tensor>& tensors) {
  return core_tensors(tensors, replica.device());
}

inline GradientMemory& gradient_memory(Replica& replica) {
  return std::any_cast<GradientMemory&>(replica.attachment);
}

// Paddle's float attributes have only 32 bits. std::from_chars reads a double only from g++ 11 on,
// and plain strtod would look for the decimal mark of the user's locale.
inline double parsed(const std::string& number) {
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  return strtod_l(number.c_str(), nullptr, plain);
}

}  // namespace pdc

// An op on the handle and a list of tensors that it reads, or changes in place.
#define PDC_READING_OP(name)                    \
  PD_BUILD_OP(pdc_##name)                       \
      .Inputs({"Handle", paddle::Vec("X")})     \
      .Outputs({"HandleOut"})                   \
      .SetInplaceMap({{"Handle", "HandleOut"}}) \
      .SetKernelFn(PD_KERNEL(name))
#define PDC_WRITING_OP(name)                                                            \
  PD_BUILD_OP(pdc_##name)                                                               \
      .Inputs({"Handle", paddle::Vec("X")})                                             \
      .Outputs({"HandleOut", paddle::Vec("Out")})                                       \
      .SetInplaceMap({{"Handle", "HandleOut"}, {paddle::Vec("X"), paddle::Vec("Out")}}) \
      .SetKernelFn(PD_KERNEL(name))
