// The collectives that users put in their own programs. Each makes a new tensor, and takes the
// handle of a ProcessGroup in place, which keeps them in program order.
#include <numeric>

#include "core/kernels/reduce.h"
#include "core/process_group/operations.h"
#include "core/process_group/process_group.h"
#include "op_tools.h"

namespace pdc::static_ops {
namespace {

using Kind = Call::Kind;
using Shape = std::vector<int64_t>;

std::vector<paddle::Tensor> init(const paddle::optional<paddle::Tensor>& /*after*/, int rank,
                                 const std::vector<std::string>& endpoints,
                                 const std::string& job_id, const std::vector<int>& host_of,
                                 const std::string& transport, float timeout) {
  return {reporting([&] {
    auto group =
        open_group({rank, endpoints, job_id}, host_of, transport, Seconds(timeout), Kind::kInit);
    return owning_handle(open_handle(std::move(group)));
  })};
}

DType element_type(const paddle::Tensor& tensor) {
  switch (tensor.dtype()) {
    case phi::DataType::INT8:
      return DType::kInt8;
    case phi::DataType::UINT8:
      return DType::kUInt8;
    case phi::DataType::INT32:
      return DType::kInt32;
    case phi::DataType::INT64:
      return DType::kInt64;
    case phi::DataType::BOOL:
      return DType::kBool;
    default:
      return core_dtype(tensor.dtype());
  }
}

// A size of -1 is one that only a run will show.
Shape result_shape(Kind kind, Shape shape, int ranks) {
  if (kind == Kind::kAllGather) shape.insert(shape.begin(), ranks);
  if (kind == Kind::kReduceScatter && shape.at(0) > 0) shape[0] /= ranks;
  return shape;
}

paddle::Tensor compute(ProcessGroup& group, Call call, const paddle::Tensor& x) {
  const bool is_split = call.kind == Kind::kReduceScatter || call.kind == Kind::kAllToAll;
  if (is_split && x.shape().at(0) % group.size() != 0) {
    throw CommunicationError(text("in static.", call.label(), ", rank ", group.rank(), " has ",
                                  x.shape()[0], " rows, which cannot be split evenly among ",
                                  group.size(), " ranks. Pad them."));
  }
  call.dtype = element_type(x);
  call.count = x.numel() / (is_split ? group.size() : 1);
  const Shape shape = result_shape(call.kind, x.shape(), group.size());
  const int64_t elements = std::accumulate(shape.begin(), shape.end(), 1L, std::multiplies());
  const Tensor in = core_tensor(x);
  const Tensor out = new_tensor(elements * size_of(call.dtype), call.dtype);
  const Operation operation{call, {in.data, in.bytes}, {out.data, out.bytes}};
  if (call.kind == Kind::kAllReduce || call.kind == Kind::kReduce ||
      call.source() == group.rank()) {
    operation.out.copy_from(operation.in.data);
  }
  Communicator& collectives = group.collectives();
  collectives.channel().forget_interrupts();
  collectives.wait(collectives.start(call, std::ref(operation), Communicator::Waiting::kSoon));
  return tensor_over(out.data, shape, x.dtype(), out.owner);
}

template <typename Body>
std::vector<paddle::Tensor> on_group(const paddle::Tensor& handle, Body body) {
  return {reporting([&] {
    const auto group = std::static_pointer_cast<ProcessGroup>(find_handle(number_in(handle)));
    if (!group) {
      throw CommunicationError(
          "the startup program has not run in this scope since the first static collective was "
          "added. Build the program first, and then run its startup program on every rank.");
    }
    try {
      return body(*group);
    } catch (const std::exception& error) {
      // The peers would pair this call of theirs with our next one.
      group->collectives().channel().fail(error.what());
    }
  })};
}

template <Kind kKind>
std::vector<paddle::Tensor> collective(paddle::Tensor& handle, const paddle::Tensor& x,
                                       int /*ranks*/, int op, int root) {
  return on_group(handle, [&](ProcessGroup& group) {
    return compute(group, {kKind, DType::kByte, root, -1, static_cast<Op>(op)}, x);
  });
}

// Of the sum of all ranks' losses. A gradient op cannot take the handle in place, so
// `pdc_static_order` does that after each.
template <Kind kKind>
std::vector<paddle::Tensor> gradient(const paddle::Tensor& handle, const paddle::Tensor& x,
                                     const paddle::Tensor& of_result, int ranks, int op, int root) {
  return on_group(handle, [&](ProcessGroup& group) {
    const Kind reverse = kKind == Kind::kAllGather       ? Kind::kReduceScatter
                         : kKind == Kind::kReduceScatter ? Kind::kAllGather
                         : kKind == Kind::kBroadcast     ? Kind::kReduce
                                                         : kKind;
    const Call call{reverse, DType::kByte, root, -1, static_cast<Op>(op)};
    const paddle::Tensor found = compute(group, call, of_result);
    const Tensor values = core_tensor(found);
    const bool is_zero = kKind == Kind::kBroadcast && group.rank() != root;
    const double factor = kKind == Kind::kReduceScatter ? call.share_of(ranks) : 1;
    scale(values.dtype, values.data, values.count(), is_zero ? 0 : factor);
    return tensor_over(values.data, x.shape(), x.dtype(), values.owner);
  });
}

void order(paddle::Tensor& /*handle*/) {}

// Paddle infers the output that is in place by itself.
template <Kind kKind>
Shapes shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes& attributes) {
  return {result_shape(kKind, inputs.at(1), paddle::any_cast<int>(attributes.at(0)))};
}

DataTypes types(const DataTypes& inputs, const std::vector<DataTypes>&, const Attributes&) {
  return {inputs.at(1)};
}

// Stands for all parts of a gradient op. Without one, Paddle's own refusal suggests a wrong remedy.
template <typename Result, typename... Arguments>
Result refuse_gradient(Arguments...) {
  PADDLE_THROW(common::errors::InvalidArgument(
      "a static collective that takes a min, max or prod has no gradient, but the loss depends on "
      "one. Give it x.detach(), or reduce static.all_gather(x) along axis 0."));
}

std::vector<paddle::Tensor> no_kernel(const paddle::Tensor&, const paddle::Tensor&) {
  return refuse_gradient<std::vector<paddle::Tensor>>();
}

}  // namespace
}  // namespace pdc::static_ops

PD_BUILD_OP(pdc_static_init)
    .Inputs({paddle::Optional("After")})
    .Outputs({"Handle"})
    .Attrs({"rank: int", "endpoints: std::vector<std::string>", "job_id: std::string",
            "host_of: std::vector<int>", "transport: std::string", "timeout: float"})
    .SetKernelFn(PD_KERNEL(pdc::static_ops::init))
    .SetInferShapeFn(pdc::one_value)
    .SetInferDtypeFn(pdc::of_type<phi::DataType::INT64>);

PD_BUILD_OP(pdc_static_order)
    .Inputs({"Handle"})
    .Outputs({"HandleOut"})
    .SetInplaceMap({{"Handle", "HandleOut"}})
    .SetKernelFn(PD_KERNEL(pdc::static_ops::order));

#define PDC_FORWARD_OP(name, kind)                                                \
  PD_BUILD_OP(pdc_static_##name)                                                  \
      .Inputs({"Handle", "X"})                                                    \
      .Outputs({"HandleOut", "Out"})                                              \
      .Attrs({"ranks: int", "op: int", "root: int"})                              \
      .SetInplaceMap({{"Handle", "HandleOut"}})                                   \
      .SetKernelFn(PD_KERNEL(pdc::static_ops::collective<pdc::Call::Kind::kind>)) \
      .SetInferShapeFn(pdc::static_ops::shapes<pdc::Call::Kind::kind>)            \
      .SetInferDtypeFn(pdc::static_ops::types)

// With a function for its shape, a legacy gradient op would ask the handle for one, and fail.
#define PDC_STATIC_OP(name, kind)                    \
  PDC_FORWARD_OP(name, kind);                        \
  PD_BUILD_GRAD_OP(pdc_static_##name)                \
      .Inputs({"Handle", "X", paddle::Grad("Out")})  \
      .Outputs({paddle::Grad("X")})                  \
      .Attrs({"ranks: int", "op: int", "root: int"}) \
      .SetKernelFn(PD_KERNEL(pdc::static_ops::gradient<pdc::Call::Kind::kind>))

#define PDC_NONLINEAR_OP(name, kind)                      \
  PDC_FORWARD_OP(name, kind);                             \
  PD_BUILD_GRAD_OP(pdc_static_##name)                     \
      .Inputs({"X", paddle::Grad("Out")})                 \
      .Outputs({paddle::Grad("X")})                       \
      .SetKernelFn(PD_KERNEL(pdc::static_ops::no_kernel)) \
      .SetInferShapeFn(pdc::static_ops::refuse_gradient)

PDC_STATIC_OP(all_reduce, kAllReduce);
PDC_STATIC_OP(broadcast, kBroadcast);
PDC_STATIC_OP(all_gather, kAllGather);
PDC_STATIC_OP(reduce_scatter, kReduceScatter);
PDC_STATIC_OP(all_to_all, kAllToAll);
PDC_NONLINEAR_OP(nonlinear_all_reduce, kAllReduce);
PDC_NONLINEAR_OP(nonlinear_reduce_scatter, kReduceScatter);
