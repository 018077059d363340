// An op's tensors as core sees them, and the memory of one replica's gradients.
#pragma once

#include <map>

#include "core/replica/replica.h"
#include "tensors.h"

namespace pdc {

struct PaddleReplica : Replica {
  using Replica::Replica;

  // In a legacy program an op does not get a variable's tensor, but a second one over its memory.
  bool gets_variables = false;
  std::map<int, std::map<size_t, paddle::Tensor>> copies;  // of lent ones, by bucket and position
  std::weak_ptr<phi::TensorBase> last_handle;
  std::vector<std::pair<Memory*, Memory>> to_reuse;
};

class PaddleOperands : public Operands {
 public:
  PaddleOperands(PaddleReplica& replica, const paddle::Tensor& handle,
                 const std::vector<paddle::Tensor>& tensors)
      : replica_(replica), handle_(handle), tensors_(tensors) {}

  size_t size() const override { return tensors_.size(); }
  Tensors slice(size_t begin, size_t end) const override {
    Tensors views;
    views.reserve(end - begin);
    for (size_t i = begin; i < end; ++i) views.push_back(view_of(tensors_.at(i)));
    return views;
  }

  Tensors lend(int bucket, size_t count, bool reuse) override {
    const long sole_use = replica_.gets_variables ? 1 : 2;
    Tensors lent;
    for (size_t i = 0; i < count; ++i) {
      const paddle::Tensor& gradient = tensors_.at(i);
      Memory& holder = holder_of(gradient);
      const bool is_shared = holder.use_count() > sole_use && dense(gradient).initialized();
      if (is_shared) replica_.copies[bucket][i] = gradient.copy_to(gradient.place(), true);
      lent.push_back(view_of(is_shared ? replica_.copies[bucket][i] : gradient));
      if (reuse && replica_.gets_variables && holder)
        replica_.to_reuse.emplace_back(&holder, holder);
    }
    return lent;
  }

  void take_back(int bucket) override {
    for (const auto& [i, copy] : replica_.copies[bucket]) become(tensors_.at(i), copy);
    replica_.copies.erase(bucket);
  }

  // Alone, Paddle frees each gradient after its update and reuses the memory for the next. Waiting
  // for the mean makes them all live at once, so the C library returns that memory to the system
  // after every step, and faulting it back in costs more than the allreduce. A kernel writes into
  // whatever memory its output already has, so we put last step's back before the step begins.
  void reuse_memory() override {
    // Each compiled form of the program has its own variables, and its own pointer to the handle.
    // If the last step ran in another, its variables may be gone.
    const auto last = std::exchange(replica_.last_handle, handle_.impl());
    const bool same_executor =
        !last.expired() && !last.owner_before(handle_.impl()) && !handle_.impl().owner_before(last);
    for (const auto& [variable, memory] : replica_.to_reuse) {
      // Memory that some other tensor has come to share is no longer ours to reuse.
      if (same_executor && memory.use_count() == 1 && !*variable) *variable = memory;
    }
    replica_.to_reuse.clear();
    replica_.copies.clear();  // of a step that was taken back
  }

  std::vector<int64_t> shape_of(size_t i) const override { return tensors_.at(i).shape(); }

  void require_plain_layout(size_t i) const override {
    if (tensors_.at(i).layout() != phi::DataLayout::ONEDNN) return;
    throw CommunicationError(
        "our ops cannot read a tensor in oneDNN's layout. Unset FLAGS_use_onednn and "
        "FLAGS_use_mkldnn.");
  }

  std::pair<size_t, int64_t> row_of(size_t i) const override {
    return {phi::SizeOf(tensors_.at(i).dtype()), tensors_[i].shape().back()};
  }

  void replace(size_t i, const Tensor& values, const std::vector<int64_t>& shape) override {
    phi::DenseTensor& now = dense(tensors_.at(i));
    const phi::DataType dtype = values.dtype == DType::kInt64   ? phi::DataType::INT64
                                : values.dtype == DType::kInt32 ? phi::DataType::INT32
                                                                : now.dtype();
    // A shard is shown again in every step.
    const bool is_there = now.dtype() == dtype && shape == std::vector<int64_t>{now.numel()} &&
                          now.data() == values.data;
    if (!is_there) become(tensors_[i], tensor_over(values.data, shape, dtype, values.owner));
  }

  // A fetch of it then gives None, or in a legacy program an array with no values.
  void clear(size_t i) override {
    static double none;
    replica_.copies.clear();
    if (replica_.gets_variables) return holder_of(tensors_.at(i)).reset();
    become(tensors_.at(i), tensor_over(&none, {0}, tensors_[i].dtype(), nullptr));
  }

 private:
  Tensor view_of(const paddle::Tensor& tensor) const { return core_tensor(tensor, device_); }

  PaddleReplica& replica_;
  const int device_ = replica_.device().traits().number;
  const paddle::Tensor& handle_;
  const std::vector<paddle::Tensor>& tensors_;
};

}  // namespace pdc
