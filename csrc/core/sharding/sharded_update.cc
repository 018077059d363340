#include "core/sharding/sharded_update.h"

namespace pdc {
namespace {

constexpr size_t kShardValues = 16;  // a shard is a multiple of this, if there are enough
constexpr size_t kFaultBytes = 1024;

}  // namespace

ShardedUpdate::ShardedUpdate(Seat& seat, const Options& options, std::shared_ptr<ChunkStore> store)
    : seat_(seat),
      rules_(options.rules),
      shard_(cut(options.buckets), seat.replica(), seat.replicas(), std::move(store)) {}

size_t ShardedUpdate::stride_of(const InFlight& bucket) const {
  return divide_up(bucket.count, seat_.replicas() * kShardValues) * kShardValues;
}

Range ShardedUpdate::range_of(const InFlight& bucket, int rank) const {
  const size_t width = size_of(rules_[bucket.first].dtype), most = stride_of(bucket);
  const size_t first = std::min(bucket.count, rank * most);
  return {first * width, std::min(most, bucket.count - first) * width};
}

std::vector<Shard::Parameter> ShardedUpdate::cut(const std::vector<Bucket>& buckets) {
  for (const auto& [parameters, is_scattered] : buckets) {
    InFlight bucket{bucket_of_.size(), parameters, 0, is_scattered, {}};
    bucket_of_.insert(bucket_of_.end(), parameters, buckets_.size());
    for (size_t i = bucket.first; i < bucket_of_.size(); ++i) {
      bucket.count += rules_[i].count;
      if (is_scattered) scattered_.push_back(i);
    }
    buckets_.push_back(bucket);
  }
  std::vector<Shard::Parameter> parameters;
  for (const InFlight& bucket : buckets_) {
    const Range own = range_of(bucket, seat_.replica());
    size_t start = 0;
    for (size_t i = bucket.first; i < bucket.first + bucket.parameters;
         start += rules_[i++].count) {
      const Rule& rule = rules_[i];
      const auto inside = [&](size_t offset) {
        return std::clamp(offset / size_of(rule.dtype), start, start + rule.count) - start;
      };
      const size_t first = inside(own.offset), last = inside(own.offset + own.bytes);
      parameters.push_back({wide_type(rule.dtype), rule.count, first, last - first, rule.state});
    }
  }
  return parameters;
}

void ShardedUpdate::settle(Call call, const std::vector<Tensor>& state, uint64_t sample,
                           const std::function<void()>& if_samples_differ) {
  struct Report {
    uint64_t sample, history, has_fault;
  };
  Shard::Finding finding = shard_.examine(state);
  const Report own{sample, finding.history, !finding.fault.empty()};
  const std::string all =
      seat_.team().gather_from_ranks(call, {reinterpret_cast<const char*>(&own), sizeof own});
  std::vector<Report> reports(seat_.replicas());
  std::memcpy(reports.data(), all.data(), all.size());
  const auto first_rank = [&](auto is_odd) -> size_t {
    return std::find_if(reports.begin(), reports.end(), is_odd) - reports.begin();
  };

  if (first_rank([&](const Report& each) { return each.sample != sample; }) < reports.size()) {
    if_samples_differ();
  }
  if (const size_t rank = first_rank([](const Report& each) { return each.has_fault; });
      rank < reports.size()) {
    finding.fault.resize(kFaultBytes);
    call.root = rank;
    seat_.run(call, Buffer(finding.fault.data(), kFaultBytes));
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
  seat_.failing_all([&] { shard_.adopt(state, finding.history); });
  sample_ = reports[0].sample;
}

void ShardedUpdate::share_whole(Call call, std::vector<Tensor>& state) {
  std::vector<DType> types;
  for (size_t i = 0; i < state.size(); ++i) {
    types.push_back(shard_.is_whole(i, state[i]) ? state[i].dtype : DType::kByte);
  }
  seat_.run(call, Buffer(types.data(), types.size() * sizeof(DType)));
  Buffer whole;
  for (size_t i = 0; i < state.size(); ++i) {
    if (types[i] == DType::kByte) continue;
    if (seat_.replica() != call.root) {
      state[i] = new_tensor(shard_.parameter_of(i).whole * size_of(types[i]), types[i]);
    }
    whole.append(state[i].data, state[i].bytes);
  }
  seat_.run(call, whole);
}

Buffer ShardedUpdate::describe(Call& call, const std::vector<Tensor>& tensors) const {
  const InFlight& bucket = buckets_.at(call.bucket);
  const Buffer all = buffer_over(tensors);
  call.dtype = rules_[bucket.first].dtype;
  call.count = bucket.count;
  require_declared_size(all.bytes() == bucket.count * size_of(call.dtype));
  return all;
}

Tensor ShardedUpdate::gradient_of(int parameter, bool own_part) const {
  const InFlight& bucket = buckets_[bucket_of_.at(parameter)];
  Tensor gradient = bucket.gradients.at(parameter - bucket.first);
  if (own_part) {
    const Shard::Parameter& own = shard_.parameters()[parameter];
    gradient.data += own.first * size_of(gradient.dtype);
    gradient.bytes = own.count * size_of(gradient.dtype);
  }
  return gradient;
}

ShardedUpdate::Operands ShardedUpdate::sort_out(const std::vector<Tensor>& operands) {
  Operands sorted{{operands.begin(), operands.begin() + rules_.size()},
                  {},
                  {},
                  operands.data() + rules_.size()};
  for (const InFlight& bucket : buckets_) {
    std::copy(bucket.gradients.begin(), bucket.gradients.end(),
              sorted.gradients.begin() + bucket.first);
  }
  let_go();
  for (size_t i = 0; i < rules_.size(); sorted.scalars += rules_[i++].operands()) {
    sorted.own.push_back(sorted.scalars);
    sorted.parameters.push_back(*sorted.scalars);
    for (const Tensor& each : {sorted.parameters[i], sorted.gradients[i]}) {
      require_declared_size(each.dtype == rules_[i].dtype && each.count() == rules_[i].count);
    }
  }
  return sorted;
}

DescentValues ShardedUpdate::values_in(const Shard::Stretch& stretch,
                                       const Operands& operands) const {
  const Rule& rule = rules_[stretch.parameter];
  const size_t offset = stretch.first * size_of(rule.dtype);
  return {rule.dtype,
          operands.gradients[stretch.parameter].data + offset,
          operands.parameters[stretch.parameter].data + offset,
          stretch.values[0],
          stretch.values[1],
          stretch.values[rule.descent.moments()]};
}

}  // namespace pdc
