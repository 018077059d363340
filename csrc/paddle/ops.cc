// The custom ops. Each takes the handle in place: it finds the replica, and it is the token that
// makes Paddle's executor run these ops in program order.
#include "core/base/error.h"
#include "core/training/process.h"
#include "gloo_transport.h"
#include "gradient_memory.h"
#include "paddle/common/enforce.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/tensor_utils.h"
#include "paddle/phi/core/dense_tensor.h"

namespace {

using paddle::Tensor;
using Strings = std::vector<std::string>;

// Of the ways to throw from an op, this one reaches Python as a RuntimeError with our text.
template <typename Body>
auto reporting(Body body) {
  try {
    return body();
  } catch (const std::exception& error) {
    PADDLE_THROW(common::errors::Unavailable("%s", error.what()));
  }
}

pdc::DType core_dtype(phi::DataType dtype) {
  switch (dtype) {
    case phi::DataType::FLOAT16:
      return pdc::DType::kFloat16;
    case phi::DataType::BFLOAT16:
      return pdc::DType::kBFloat16;
    case phi::DataType::FLOAT32:
      return pdc::DType::kFloat32;
    case phi::DataType::FLOAT64:
      return pdc::DType::kFloat64;
    default:
      return pdc::DType::kByte;
  }
}

std::vector<pdc::Tensor> core_tensors(const std::vector<Tensor>& tensors) {
  std::vector<pdc::Tensor> views;
  views.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    auto& dense = static_cast<phi::DenseTensor&>(*tensor.impl());
    pdc::Tensor view{nullptr, 0, core_dtype(dense.dtype()), dense.Holder()};
    if (dense.numel() != 0) {
      if (!dense.initialized()) {
        throw pdc::CommunicationError(
            "a parameter or gradient has no value. Run the startup program, and load whatever it "
            "does not initialise, before training.");
      }
      if (!tensor.is_cpu() || !dense.meta().is_contiguous()) {
        throw pdc::CommunicationError(
            "only contiguous tensors on the CPU can be sent. Use Executor(paddle.CPUPlace()).");
      }
      view.data = static_cast<char*>(dense.data());
      view.bytes = dense.numel() * phi::SizeOf(dense.dtype());
    }
    views.push_back(std::move(view));
  }
  return views;
}

// The mean is written in place, and must not show in another tensor over the same memory.
void unshare(const Tensor& tensor) {
  auto& dense = static_cast<phi::DenseTensor&>(*tensor.impl());
  if (!dense.initialized() || dense.Holder().use_count() == 1) return;
  const Tensor copy = tensor.copy_to(tensor.place(), true);
  dense.ShareBufferWith(static_cast<phi::DenseTensor&>(*copy.impl()));
}

int64_t number_in(const Tensor& handle) {
  return handle.initialized() ? *handle.data<int64_t>() : 0;
}

// The tensor owns the replica: it closes when the scope goes, or the startup program runs again.
Tensor owning_handle(int64_t number) {
  return paddle::from_blob(new int64_t(number), {1}, phi::DataType::INT64, phi::DataLayout::NCHW,
                           phi::CPUPlace(), [](void* data) {
                             const std::unique_ptr<int64_t> owned(static_cast<int64_t*>(data));
                             pdc::close_replica(*owned);
                           });
}

pdc::GradientMemory& gradient_memory(pdc::Replica& replica) {
  if (!replica.attachment.has_value()) replica.attachment = pdc::GradientMemory();
  return std::any_cast<pdc::GradientMemory&>(replica.attachment);
}

std::vector<Tensor> comm_init(const paddle::optional<Tensor>& /*after*/, const std::string& key,
                              int rank, const Strings& endpoints, const std::string& job_id,
                              const std::vector<int>& host_of, float timeout,
                              const std::string& fingerprint, const Strings& entries, int buckets,
                              int accumulate_steps, const Strings& watched, int trained) {
  pdc::Replica::Options options;
  options.communicator.host_of = host_of;
  options.communicator.terms = {fingerprint, entries};
  options.communicator.connect = pdc::connect_gloo;
  options.communicator.patience.timeout = pdc::Seconds(timeout);
  options.buckets = buckets;
  options.accumulate_steps = accumulate_steps;
  options.watched = watched;
  options.trained = trained;
  return {owning_handle(
      reporting([&] { return pdc::open_replica(key, {rank, endpoints, job_id}, options); }))};
}

void broadcast(Tensor& handle, std::vector<Tensor>& variables, int root) {
  reporting(
      [&] { pdc::find_replica(number_in(handle))->broadcast(core_tensors(variables), root); });
}

void begin_step(Tensor& handle, std::vector<Tensor>& watched) {
  reporting([&] {
    const auto replica = pdc::find_replica_for_step(number_in(handle));
    replica->begin_step(core_tensors(watched));
    gradient_memory(*replica).hand_back(handle);
  });
}

// Only the wait declares that it writes the gradients. Nothing reads them in between.
void all_reduce_start(Tensor& handle, const std::vector<Tensor>& gradients, int bucket,
                      bool keep_memory) {
  reporting([&] {
    const auto replica = pdc::find_replica(number_in(handle));
    for (const Tensor& gradient : gradients) unshare(gradient);
    replica->start(bucket, core_tensors(gradients));
    if (keep_memory) gradient_memory(*replica).keep(gradients);
  });
}

void all_reduce_wait(Tensor& handle, std::vector<Tensor>& /*gradients*/, int bucket) {
  reporting([&] { pdc::find_replica(number_in(handle))->wait(bucket); });
}

// Reads the parameters, so that it runs only if all their updates have.
void end_step(Tensor& handle, const std::vector<Tensor>& /*watched*/) {
  reporting([&] { pdc::find_replica(number_in(handle))->end_step(); });
}

// Holds back the readers of a tensor until our earlier ops have run.
void fence(Tensor& /*handle*/, Tensor& /*held*/) {}

std::vector<Tensor> update_is_due(const Tensor& handle) {
  const bool due = reporting([&] { return pdc::find_replica(number_in(handle))->update_is_due(); });
  return {paddle::from_blob(new bool(due), {1}, phi::DataType::BOOL, phi::DataLayout::NCHW,
                            phi::CPUPlace(), [](void* data) { delete static_cast<bool*>(data); })};
}

// Shape and type inference for an op whose only output is one value.
std::vector<std::vector<int64_t>> one_value(const std::vector<std::vector<int64_t>>&,
                                            const std::vector<std::vector<std::vector<int64_t>>>&,
                                            const std::vector<paddle::any>&) {
  return {{1}};
}

template <phi::DataType kType>
std::vector<phi::DataType> of_type(const std::vector<phi::DataType>&,
                                   const std::vector<std::vector<phi::DataType>>&,
                                   const std::vector<paddle::any>&) {
  return {kType};
}

}  // namespace

PD_BUILD_OP(pdc_comm_init)
    .Inputs({paddle::Optional("After")})
    .Outputs({"Handle"})
    .Attrs({"key: std::string", "rank: int", "endpoints: std::vector<std::string>",
            "job_id: std::string", "host_of: std::vector<int>", "timeout: float",
            "fingerprint: std::string", "entries: std::vector<std::string>", "buckets: int",
            "accumulate_steps: int", "watched: std::vector<std::string>", "trained: int"})
    .SetKernelFn(PD_KERNEL(comm_init))
    .SetInferShapeFn(one_value)
    .SetInferDtypeFn(of_type<phi::DataType::INT64>);

PD_BUILD_OP(pdc_broadcast)
    .Inputs({"Handle", paddle::Vec("X")})
    .Outputs({"HandleOut", paddle::Vec("Out")})
    .Attrs({"root: int"})
    .SetInplaceMap({{"Handle", "HandleOut"}, {paddle::Vec("X"), paddle::Vec("Out")}})
    .SetKernelFn(PD_KERNEL(broadcast));

PD_BUILD_OP(pdc_begin_step)
    .Inputs({"Handle", paddle::Vec("X")})
    .Outputs({"HandleOut", paddle::Vec("Out")})
    .SetInplaceMap({{"Handle", "HandleOut"}, {paddle::Vec("X"), paddle::Vec("Out")}})
    .SetKernelFn(PD_KERNEL(begin_step));

PD_BUILD_OP(pdc_all_reduce_start)
    .Inputs({"Handle", paddle::Vec("X")})
    .Outputs({"HandleOut"})
    .Attrs({"bucket: int", "keep_memory: bool"})
    .SetInplaceMap({{"Handle", "HandleOut"}})
    .SetKernelFn(PD_KERNEL(all_reduce_start));

PD_BUILD_OP(pdc_all_reduce_wait)
    .Inputs({"Handle", paddle::Vec("X")})
    .Outputs({"HandleOut", paddle::Vec("Out")})
    .Attrs({"bucket: int"})
    .SetInplaceMap({{"Handle", "HandleOut"}, {paddle::Vec("X"), paddle::Vec("Out")}})
    .SetKernelFn(PD_KERNEL(all_reduce_wait));

PD_BUILD_OP(pdc_end_step)
    .Inputs({"Handle", paddle::Vec("X")})
    .Outputs({"HandleOut"})
    .SetInplaceMap({{"Handle", "HandleOut"}})
    .SetKernelFn(PD_KERNEL(end_step));

PD_BUILD_OP(pdc_fence)
    .Inputs({"Handle", "X"})
    .Outputs({"HandleOut", "Out"})
    .SetInplaceMap({{"Handle", "HandleOut"}, {"X", "Out"}})
    .SetKernelFn(PD_KERNEL(fence));

PD_BUILD_OP(pdc_update_is_due)
    .Inputs({"Handle"})
    .Outputs({"Due"})
    .SetKernelFn(PD_KERNEL(update_is_due))
    .SetInferShapeFn(one_value)
    .SetInferDtypeFn(of_type<phi::DataType::BOOL>);
