#pragma once

#include <map>

#include "tensors.h"

namespace pdc {

// Looks after the memory of one replica's gradients.
class GradientMemory {
 public:
  // In a legacy program an op does not get a variable's tensor, but a second one over its memory.
  explicit GradientMemory(bool gets_variables) : gets_variables_(gets_variables) {}

  // A result that is written in place must not show in another tensor over the same memory.
  paddle::Tensor unshared(const paddle::Tensor& tensor) const {
    const long sole_use = gets_variables_ ? 1 : 2;
    if (holder_of(tensor).use_count() <= sole_use || !dense(tensor).initialized()) return tensor;
    return tensor.copy_to(tensor.place(), true);
  }

  // Returns the tensors in which to average a bucket, until take_back().
  std::vector<paddle::Tensor> lend(int bucket, const std::vector<paddle::Tensor>& gradients) {
    std::vector<paddle::Tensor> lent;
    for (size_t i = 0; i < gradients.size(); ++i) {
      lent.push_back(unshared(gradients[i]));
      if (lent[i].impl() != gradients[i].impl()) copies_[bucket][i] = lent[i];
    }
    return lent;
  }

  void take_back(int bucket, const std::vector<paddle::Tensor>& gradients) {
    for (const auto& [i, copy] : copies_[bucket]) become(gradients.at(i), copy);
    copies_.erase(bucket);
  }
  void drop_copies() { copies_.clear(); }

  // A fetch of it then gives None, or in a legacy program an array with no values.
  void empty(const paddle::Tensor& gradient) const {
    static double none;
    if (gets_variables_) return holder_of(gradient).reset();
    become(gradient, tensor_over(&none, {0}, gradient.dtype(), nullptr));
  }

  // Alone, Paddle frees each gradient after its update and reuses the memory for the next. Waiting
  // for the mean makes them all live at once, so the C library returns that memory to the system
  // after every step, and faulting it back in costs more than the allreduce. A kernel writes into
  // whatever memory its output already has, so we put last step's back before the step begins.
  void keep(const std::vector<paddle::Tensor>& gradients) {
    for (const paddle::Tensor& gradient : gradients) {
      Memory& holder = holder_of(gradient);
      if (gets_variables_ && holder) kept_.emplace_back(&holder, holder);
    }
  }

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
      if (same_executor && memory.use_count() == 1 && !*variable) *variable = memory;
    }
    kept_.clear();
    drop_copies();  // of a step that was taken back
  }

 private:
  bool gets_variables_;
  std::map<int, std::map<size_t, paddle::Tensor>> copies_;  // by bucket and position
  std::weak_ptr<phi::TensorBase> last_handle_;
  std::vector<std::pair<Memory*, Memory>> kept_;
};

}  // namespace pdc
