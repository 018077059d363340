// The ops of a transpiled program. Each takes the handle in place: it finds the replica, and it is
// the token that makes Paddle's executor run these ops in program order.
#include "gloo_transport.h"
#include "replica_ops.h"

namespace {

using paddle::Tensor;
using pdc::gradient_memory;
using pdc::number_in;
using pdc::parsed;
using pdc::reporting;
using pdc::tensors_for;
using pdc::with_replica;
using Tensors = std::vector<Tensor>;
using Strings = std::vector<std::string>;

// With a `paddle_ring`, Paddle's own ops move the data, and this gives them their communicator.
Tensors comm_init(const paddle::optional<Tensor>& /*after*/, const std::string& key, int rank,
                  const Strings& endpoints, const std::string& job_id,
                  const std::vector<int>& host_of, int threads, float timeout,
                  const std::string& fingerprint, const Strings& entries, int buckets,
                  int accumulate_steps, bool sums, const Strings& watched, int trained,
                  const std::string& paddle_ring, bool gets_variables, bool on_gpu) {
  pdc::Membership membership{key, {rank, endpoints, job_id}, threads, {}, {}};
  membership.communicator.host_of = host_of;
  membership.communicator.terms = {fingerprint, entries};
  membership.communicator.patience.timeout = pdc::Seconds(timeout);
  membership.replica = {buckets, accumulate_steps, sums, watched, static_cast<size_t>(trained)};
  return {reporting([&] {
    membership.communicator.connect =
        paddle_ring.empty()
            ? pdc::connect_gloo
            : pdc::connect_paddle_ring(paddle_ring, membership.job, pdc::Seconds(timeout));
    if (on_gpu) membership.replica.make_engine = pdc::gpu_support->make_engine;
    const int64_t number = pdc::open_replica(membership);
    const auto replica = pdc::find_replica(number);
    replica->attachment = pdc::GradientMemory(gets_variables);
    return pdc::owning_handle(number, pdc::close_replica, replica->device());
  })};
}

void broadcast(Tensor& handle, Tensors& variables, int root) {
  with_replica(handle,
               [&](auto& replica) { replica.broadcast(tensors_for(replica, variables), root); });
}

void average(Tensor& handle, Tensors& variables) {
  with_replica(handle, [&](auto& replica) { replica.average(tensors_for(replica, variables)); });
}

void begin_step(Tensor& handle, Tensors& watched) {
  reporting([&] {
    const auto replica = pdc::find_replica_for_step(number_in(handle));
    replica->begin_step(tensors_for(*replica, watched));
    gradient_memory(*replica).hand_back(handle);
  });
}

void follow_loss_scale(Tensor& handle, const Tensors& scale_and_unit,
                       const std::vector<int>& dtypes) {
  with_replica(handle, [&](auto& replica) {
    const std::vector<pdc::Tensor> both = tensors_for(replica, scale_and_unit);
    std::vector<pdc::DType> types;
    for (const int each : dtypes) types.push_back(static_cast<pdc::DType>(each));
    replica.follow_loss_scale(both.at(0), both.at(1), types);
  });
}

// Only the wait declares that it writes the gradients. Nothing reads them in between.
void all_reduce_start(Tensor& handle, const Tensors& gradients, int bucket, bool keep_memory) {
  with_replica(handle, [&](auto& replica) {
    replica.start(bucket, tensors_for(replica, gradient_memory(replica).lend(bucket, gradients)));
    if (keep_memory) gradient_memory(replica).keep(gradients);
  });
}

void all_reduce_wait(Tensor& handle, Tensors& gradients, int bucket) {
  with_replica(handle, [&](auto& replica) {
    replica.wait(bucket);
    gradient_memory(replica).take_back(bucket, gradients);
  });
}

// Adds zeros to the end, and returns where they are.
char* extend(pdc::Tensor& tensor, size_t bytes) {
  const pdc::Tensor shorter =
      std::exchange(tensor, pdc::new_tensor(tensor.bytes + bytes, tensor.dtype));
  char* added = std::copy_n(shorter.data, shorter.bytes, tensor.data);
  std::fill_n(added, bytes, 0);
  return added;
}

// `rows` alternates between ids and their gradients. The results have other names than these.
// With a table of -1 nothing is sent.
void gather_rows(Tensor& handle, Tensors& rows, int table, int64_t extra_row) {
  with_replica(handle, [&](auto& replica) {
    std::vector<pdc::Tensor> all = pdc::core_tensors(rows);
    if (table >= 0) all = replica.gather_rows(table, all);
    for (int times = extra_row >= 0 ? 2 : 0; times > 0; --times) {
      const size_t id_bytes = phi::SizeOf(rows[0].dtype());
      std::memcpy(extend(all[0], id_bytes), &extra_row, id_bytes);  // the low bytes come first
      extend(all[1], rows[1].shape().back() * phi::SizeOf(rows[1].dtype()));
    }
    for (size_t i = 0; i < rows.size(); ++i) {
      const int64_t width = i % 2 == 0 ? 1 : rows[i].shape().back();
      const int64_t height = all[i].bytes / phi::SizeOf(rows[i].dtype()) / width;
      pdc::become(rows[i],
                  pdc::tensor_over(all[i].data, {height, width}, rows[i].dtype(), all[i].owner));
    }
  });
}

void gather_turns(Tensor& handle, const Tensors& gradients) {
  with_replica(handle,
               [&](auto& replica) { replica.gather_turns(tensors_for(replica, gradients)); });
}

void take_turn(Tensor& handle, Tensors& gradients, int turn) {
  with_replica(handle, [&](auto& replica) {
    for (const Tensor& each : gradients) pdc::become(each, gradient_memory(replica).unshared(each));
    replica.take_turn(turn, tensors_for(replica, gradients));
  });
}

// Reads the parameters, so that it runs only if all their updates have.
void end_step(Tensor& handle, const Tensors& watched) {
  with_replica(handle, [&](auto& replica) {
    if (replica.drift().follows_updates() && replica.update_is_due()) {
      replica.drift().note_update(tensors_for(replica, watched));
    }
    replica.end_step();
  });
}

// Holds back the readers of a tensor until our earlier ops have run.
void fence(Tensor& /*handle*/, Tensor& /*held*/) {}

Tensors update_is_due(const Tensor& handle, bool by_optimizer) {
  const auto due = std::make_shared<bool>(with_replica(handle, [&](auto& replica) {
    return by_optimizer ? replica.runs_optimizer() : replica.update_is_due();
  }));
  return {pdc::tensor_over(due.get(), {1}, phi::DataType::BOOL, due)};
}

// Paddle prints every operand of a program at every step, so LocalSGD's snapshots, and then its
// velocities if there are any, are handed over just once.
void keep_local_state(Tensor& handle, const Tensors& all, int parameters, bool watch_all) {
  using Extent = pdc::Engine::Extent;
  with_replica(handle, [&](auto& replica) {
    const std::vector<pdc::Tensor> tensors = tensors_for(replica, all);
    const auto middle = tensors.begin() + parameters;
    replica.keep({tensors.begin(), middle}, {middle, tensors.end()},
                 watch_all ? Extent::kWhole : Extent::kSample);
  });
}

// For the same reason its steps have one list: the step counter, the parameters and the constants.
struct LocalOperands {
  LocalOperands(const pdc::Replica& replica, const Tensors& all, int count)
      : parameters(tensors_for(replica, all)), steps(parameters.at(0)) {
    constants.assign(parameters.begin() + 1 + count, parameters.end());
    parameters.resize(1 + count);
    parameters.erase(parameters.begin());
  }

  std::vector<pdc::Tensor> parameters, constants;
  pdc::Tensor steps;
};

void settle_parameters(Tensor& handle, const Tensors& all, bool accept) {
  with_replica(handle, [&](auto& replica) {
    LocalOperands operands(replica, all, all.size() - 1);
    replica.settle_parameters(operands.steps, std::move(operands.parameters), accept);
  });
}

void begin_local_step(Tensor& handle, const Tensors& all, int parameters) {
  reporting([&] {
    const auto replica = pdc::find_replica_for_step(number_in(handle));
    LocalOperands operands(*replica, all, parameters);
    replica->begin_local_step(operands.steps, std::move(operands.parameters));
  });
}

void end_local_step(Tensor& handle, Tensors& all, int parameters, int k_steps, int begin_step,
                    const std::string& outer_lr, const std::string& outer_momentum) {
  with_replica(handle, [&](auto& replica) {
    const pdc::OuterOptimizer outer{parsed(outer_lr), parsed(outer_momentum)};
    LocalOperands operands(replica, all, parameters);
    replica.end_local_step(operands.steps, {k_steps, begin_step, outer},
                           std::move(operands.parameters), std::move(operands.constants));
  });
}

void finish_join(Tensor& handle, Tensors& variables) {
  with_replica(handle,
               [&](auto& replica) { replica.finish_join(tensors_for(replica, variables), {}); });
}

// In the constants' place it has all other variables that the ranks leave with alike.
void finish_local_join(Tensor& handle, Tensors& all, int parameters, int k_steps, int begin_step) {
  with_replica(handle, [&](auto& replica) {
    const LocalOperands operands(replica, all, parameters);
    std::vector<pdc::Tensor> variables = tensors_for(replica, all);
    variables.erase(variables.begin());
    replica.finish_join(variables,
                        {{operands.steps, {k_steps, begin_step, {}}, operands.parameters}});
  });
}

}  // namespace

void pdc_use_gpu_support(const pdc::GpuSupport* support) { pdc::gpu_support = support; }

PDC_WRITING_OP(broadcast).Attrs({"root: int"});
PDC_WRITING_OP(average);
PDC_WRITING_OP(begin_step);
PDC_READING_OP(follow_loss_scale).Attrs({"dtypes: std::vector<int>"});
PDC_READING_OP(all_reduce_start).Attrs({"bucket: int", "keep_memory: bool"});
PDC_WRITING_OP(all_reduce_wait).Attrs({"bucket: int"});
PDC_WRITING_OP(gather_rows).Attrs({"table: int", "extra_row: int64_t"});
PDC_READING_OP(gather_turns);
PDC_WRITING_OP(take_turn).Attrs({"turn: int"});
PDC_READING_OP(end_step);
PDC_READING_OP(keep_local_state).Attrs({"parameters: int", "watch_all: bool"});
PDC_READING_OP(settle_parameters).Attrs({"accept: bool"});
PDC_READING_OP(begin_local_step).Attrs({"parameters: int"});
PDC_WRITING_OP(end_local_step)
    .Attrs({"parameters: int", "k_steps: int", "begin_step: int", "outer_lr: std::string",
            "outer_momentum: std::string"});
PDC_WRITING_OP(finish_join);
PDC_WRITING_OP(finish_local_join).Attrs({"parameters: int", "k_steps: int", "begin_step: int"});

PD_BUILD_OP(pdc_comm_init)
    .Inputs({paddle::Optional("After")})
    .Outputs({"Handle"})
    .Attrs({"key: std::string", "rank: int", "endpoints: std::vector<std::string>",
            "job_id: std::string", "host_of: std::vector<int>", "threads: int", "timeout: float",
            "fingerprint: std::string", "entries: std::vector<std::string>", "buckets: int",
            "accumulate_steps: int", "sums: bool", "watched: std::vector<std::string>",
            "trained: int", "paddle_ring: std::string", "gets_variables: bool", "on_gpu: bool"})
    .SetKernelFn(PD_KERNEL(comm_init))
    .SetInferShapeFn(pdc::one_value)
    .SetInferDtypeFn(pdc::of_type<phi::DataType::INT64>);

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
