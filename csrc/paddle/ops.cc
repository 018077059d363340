// The ops of a transpiled program. Each takes the handle in place: it finds the replica, and it is
// the token that makes Paddle's executor run these ops in program order.
#include "core/control/handles.h"
#include "core/replica/fused_update.h"
#include "core/replica/plans.h"
#include "gloo_transport.h"
#include "op_tools.h"
#include "operands.h"

namespace {

using paddle::Tensor;
using pdc::number_in;
using pdc::reporting;
using Tensors = std::vector<Tensor>;

Tensors comm_init(const paddle::optional<Tensor>& /*after*/, const std::string& key,
                  const std::string& fingerprint, int rank,
                  const std::vector<std::string>& endpoints, const std::string& job_id,
                  float timeout, bool gets_variables) {
  return {reporting([&] {
    const pdc::Job job{rank, endpoints, job_id};
    const auto spec = pdc::spec_of(key, fingerprint);
    const pdc::Spec& backend = (*spec)["backend"];
    // Where Paddle's own ops move the data, this gives them their communicator.
    const auto connect = backend["library"].is_none()
                             ? pdc::transport_named(backend["transport"].text())
                             : pdc::connect_paddle_ring(pdc::text(backend["ring"].whole()), job,
                                                        pdc::Seconds(timeout));
    const auto make_device =
        backend["on_gpu"].is_true() ? pdc::gpu_support->make_device : pdc::make_cpu_device;
    const auto device = std::make_shared<int>();
    const auto make = [=](pdc::HostGroup host, const pdc::Spec& its_spec, auto before_step) {
      const auto replica = std::make_shared<pdc::PaddleReplica>(
          std::move(host), its_spec, make_device, std::move(before_step));
      replica->gets_variables = gets_variables;
      *device = replica->device().traits().number;
      return replica;
    };
    const int64_t number = pdc::open_replica(key, job, pdc::Seconds(timeout), connect, make);
    return pdc::owning_handle(number, *device);
  })};
}

// The kernel of every op that pdc_declare_op() makes.
template <typename List, typename... Numbers>
void run(Tensor& handle, List tensors, const std::string& op, Numbers... numbers) {
  reporting([&] {
    const auto replica = pdc::find_replica(number_in(handle));
    pdc::PaddleOperands operands(static_cast<pdc::PaddleReplica&>(*replica), handle, tensors);
    replica->algorithm().run(op, operands, {numbers...});
  });
}

template <typename List>
paddle::KernelFunc kernel_with(int numbers) {
  constexpr auto kNone = run<List>;
  constexpr auto kOne = run<List, int64_t>;
  constexpr auto kTwo = run<List, int64_t, int64_t>;
  const paddle::KernelFunc kernels[] = {paddle::KernelFuncImpl<decltype(+kNone), kNone>::Compute,
                                        paddle::KernelFuncImpl<decltype(+kOne), kOne>::Compute,
                                        paddle::KernelFuncImpl<decltype(+kTwo), kTwo>::Compute};
  return kernels[numbers];
}

// In a program that was left as it was, the handle is 0.
void fused_update(Tensor& handle, Tensors& tensors, const std::vector<std::string>& names,
                  const std::vector<float>& settings, const std::vector<int>& places) {
  reporting([&] {
    pdc::Tensors operands;
    operands.reserve(tensors.size());
    for (const Tensor& each : tensors) operands.push_back(pdc::core_tensor(each));
    const auto replica = number_in(handle) == 0 ? nullptr : pdc::find_replica(number_in(handle));
    pdc::update_fused({names, settings, places}, operands, replica.get());
  });
}

// Holds back the readers of a tensor until our earlier ops have run.
void fence(Tensor& /*handle*/, Tensor& /*held*/) {}

Tensors update_is_due(const Tensor& handle, bool by_optimizer) {
  const auto due = std::make_shared<bool>(reporting([&] {
    const auto replica = pdc::find_replica(number_in(handle));
    return !replica->rounds().is_void() && replica->algorithm().update_is_due(by_optimizer);
  }));
  return {pdc::tensor_over(due.get(), {1}, phi::DataType::BOOL, due)};
}

}  // namespace

void pdc_use_gpu_support(const pdc::GpuSupport* support) { pdc::gpu_support = support; }

// An op on the handle and a list of tensors, which it reads or `writes` in place, with up to two
// whole numbers. transpiler/ir/own_ops.py calls this, and then has Paddle register them all.
extern "C" void pdc_declare_op(const char* type, bool writes, int count, const char** numbers) {
  std::vector<std::string> outputs{"HandleOut"}, attributes{"op: std::string"};
  std::unordered_map<std::string, std::string> in_place{{"Handle", "HandleOut"}};
  if (writes) in_place[paddle::Vec("X")] = outputs.emplace_back(paddle::Vec("Out"));
  for (int i = 0; i < count; ++i) attributes.push_back(pdc::text(numbers[i], ": int64_t"));
  paddle::OpMetaInfoBuilder(type, 0)
      .Inputs({"Handle", paddle::Vec("X")})
      .Outputs(std::move(outputs))
      .Attrs(std::move(attributes))
      .SetInplaceMap(std::move(in_place))
      .SetKernelFn(writes ? kernel_with<Tensors&>(count) : kernel_with<const Tensors&>(count));
}

PD_BUILD_OP(pdc_comm_init)
    .Inputs({paddle::Optional("After")})
    .Outputs({"Handle"})
    .Attrs({"key: std::string", "fingerprint: std::string", "rank: int",
            "endpoints: std::vector<std::string>", "job_id: std::string", "timeout: float",
            "gets_variables: bool"})
    .SetKernelFn(PD_KERNEL(comm_init))
    .SetInferShapeFn(pdc::one_value)
    .SetInferDtypeFn(pdc::of_type<phi::DataType::INT64>);

PD_BUILD_OP(pdc_fused_update)
    .Inputs({"Handle", paddle::Vec("X")})
    .Outputs({"HandleOut", paddle::Vec("Out")})
    .Attrs({"names: std::vector<std::string>", "settings: std::vector<float>",
            "places: std::vector<int>"})
    .SetInplaceMap({{"Handle", "HandleOut"}, {paddle::Vec("X"), paddle::Vec("Out")}})
    .SetKernelFn(PD_KERNEL(fused_update));

PD_BUILD_OP(pdc_fence)
    .Inputs({"Handle", "X"})
    .Outputs({"HandleOut", "Out"})
    .SetInplaceMap({{"Handle", "HandleOut"}, {"X", "Out"}})
    .SetKernelFn(PD_KERNEL(fence));

PD_BUILD_OP(pdc_update_is_due)
    .Inputs({"Handle"})
    .Outputs({"Due"})
    .Attrs({"by_optimizer: bool"})
    .SetKernelFn(PD_KERNEL(update_is_due))
    .SetInferShapeFn(pdc::one_value)
    .SetInferDtypeFn(pdc::of_type<phi::DataType::BOOL>);
