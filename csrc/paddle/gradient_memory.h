#pragma once

#include <memory>
#include <vector>

#include "paddle/phi/api/include/tensor.h"
#include "paddle/phi/core/dense_tensor.h"

namespace pdc {

// Keeps the gradients' memory from one step to the next.
//
// Alone, Paddle frees each gradient after its update and reuses the memory for the next. Waiting
// for the mean makes them all live at once, so the C library returns that memory to the system
// after every step, and faulting it back in costs more than the allreduce. A kernel writes into
// whatever memory its output already has, so we put last step's back before the step begins.
class GradientMemory {
 public:
  // Call with the handle as the step's first op got it, before any gradient is computed.
  void hand_back(const paddle::Tensor& handle) {
    // Each compiled form of the program has its own variables, and its own pointer to the handle.
    // If the last step ran in another, its variables may be gone.
    const bool same_executor = !last_handle_.expired() &&
                               !last_handle_.owner_before(handle.impl()) &&
                               !handle.impl().owner_before(last_handle_);
    last_handle_ = handle.impl();
    for (const auto& [variable, memory] : kept_) {
      // Memory that some other tensor has come to share is no longer ours to reuse.
      if (same_executor && memory.use_count() == 1 && !variable->Holder()) {
        variable->ResetHolder(memory);
      }
    }
    kept_.clear();
  }

  void keep(const std::vector<paddle::Tensor>& gradients) {
    for (const paddle::Tensor& gradient : gradients) {
      auto* variable = static_cast<phi::DenseTensor*>(gradient.impl().get());
      if (variable->Holder()) kept_.emplace_back(variable, variable->Holder());
    }
  }

 private:
  std::weak_ptr<phi::TensorBase> last_handle_;
  std::vector<std::pair<phi::DenseTensor*, std::shared_ptr<phi::Allocation>>> kept_;
};

}  // namespace pdc
