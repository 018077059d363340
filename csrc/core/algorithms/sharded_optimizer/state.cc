// Keeps the shard and the scope's variables in step, whatever a user loads over those.
#include <numeric>

#include "core/algorithms/sharded_optimizer/sharded_optimizer.h"
#include "core/base/hash.h"

namespace pdc {

constexpr size_t kFaultBytes = 1024;

Tensors ShardedOptimizer::state_in(const Operands& operands) const {
  return operands.slice(operands.size() - shard_->variables().size(), operands.size());
}

// The variables pass for integers: Paddle's Momentum does not check the size of a velocity that is
// loaded from such a file, but from 3.0 its dtype.
void ShardedOptimizer::show_shard(Operands& operands) {
  size_t at = operands.size() - shard_->variables().size();
  for (Tensor own : shard_->variables()) {
    own.dtype = own.dtype == DType::kFloat64 ? DType::kInt64 : DType::kInt32;
    operands.replace(at++, own, {static_cast<int64_t>(own.count())});
  }
}

// Under a GPU's executor an op may get only copies of the scope's variables. Then show_shard()
// would not reach those, and every step would take again what a user has loaded there.
void ShardedOptimizer::require_own_shard(const Operands& operands) const {
  for (const Tensor& each : device_.is_cpu() ? Tensors() : state_in(operands)) {
    if (!is_float(each.dtype)) continue;
    host_.failing_all([] {
      throw CommunicationError(
          "the optimizer's whole state has been loaded into the scope, but on a GPU "
          "ShardedOptimizer takes state only from load_checkpoint. Run the startup program again "
          "on every rank, and load the weights into a program that has no optimizer.");
    });
  }
}

void ShardedOptimizer::clear_shard(Operands& state) {
  shard_->set_to_zeros();
  show_shard(state);
}

void ShardedOptimizer::settle_shard(Operands& state, int root) {
  require_own_shard(state);
  steps_.require_closed();
  device_.on_host(state.all(), [&](Tensors values) {
    if (root >= 0) share_whole({Call::Kind::kBroadcast, DType::kByte, root}, values);
    settle({root >= 0 ? Call::Kind::kSynchronize : Call::Kind::kSaveCheckpoint}, {}, values);
    return false;
  });
  show_shard(state);
}

void ShardedOptimizer::begin_step(Operands& operands) {
  require_own_shard(operands);
  GradAllReduce::begin_step(operands);
  if (is_due()) show_shard(operands);
}

void ShardedOptimizer::check_drift(uint64_t step, Operands& operands) {
  const Tensors watched = operands.slice(0, operands.size() - shard_->variables().size());
  drift_.compare_if_due(step, watched);
  device_.on_host(state_in(operands), [&](const Tensors& state) {
    settle({Call::Kind::kDriftCheck, DType::kByte, -1, -1, Op::kMean, step}, watched, state);
    return false;
  });
}

void ShardedOptimizer::settle(Call call, const Tensors& watched, const Tensors& state) {
  struct Report {
    uint64_t sample, history, has_fault;
  };
  // The step makes the parameters equal again, so a change to any value must show before it.
  const std::vector<uint64_t> sums = device_.checksums(
      watched, host_.replicas() > 1 ? Device::Extent::kWhole : Device::Extent::kSample);
  const uint64_t sample = std::accumulate(sums.begin(), sums.end(), uint64_t{0}, mix);
  Shard::Finding finding = shard_->examine(state);
  const Report own{sample, finding.history, !finding.fault.empty()};
  const std::string all =
      host_.team().gather_from_ranks(call, {reinterpret_cast<const char*>(&own), sizeof own});
  std::vector<Report> reports(host_.replicas());
  std::memcpy(reports.data(), all.data(), all.size());
  const auto first_rank = [&](auto is_odd) -> size_t {
    return std::find_if(reports.begin(), reports.end(), is_odd) - reports.begin();
  };

  if (first_rank([&](const Report& each) { return each.sample != sample; }) < reports.size()) {
    drift_.compare(call.step, watched);
  }
  if (const size_t rank = first_rank([](const Report& each) { return each.has_fault; });
      rank < reports.size()) {
    finding.fault.resize(kFaultBytes);
    call.root = rank;
    host_.run(call, Buffer(finding.fault.data(), kFaultBytes));
    throw CommunicationError(
        text(finding.fault.c_str(),
             ". Under ShardedOptimizer, paddle.static.save writes at most one rank's part of the "
             "optimizer's state. Use save_checkpoint and load_checkpoint; or call "
             "fleet.save_persistables on every worker, with one folder."));
  }
  if (const size_t rank =
          first_rank([&](const Report& each) { return each.history != reports[0].history; });
      rank < reports.size()) {
    throw CommunicationError(text(
        "the optimizer's state on rank 0 and on rank ", rank,
        " is not from the same step of the same run. Use save_checkpoint and load_checkpoint; "
        "or, after one rank has loaded state that is not sharded, broadcast_parameters(plan)."));
  }
  host_.failing_all([&] { shard_->adopt(state, finding.history); });
  sample_ = reports[0].sample;
}

void ShardedOptimizer::share_whole(const Call& call, Tensors& state) {
  std::vector<DType> types;
  for (size_t i = 0; i < state.size(); ++i) {
    types.push_back(shard_->is_whole(i, state[i]) ? state[i].dtype : DType::kByte);
  }
  host_.run(call, Buffer(types.data(), types.size() * sizeof(DType)));
  Buffer whole;
  for (size_t i = 0; i < state.size(); ++i) {
    if (types[i] == DType::kByte) continue;
    if (host_.replica() != call.root) {
      state[i] = new_tensor(shard_->parameter_of(i).whole * size_of(types[i]), types[i]);
    }
    whole.append(state[i].data, state[i].bytes);
  }
  host_.run(call, whole);
}

}  // namespace pdc
