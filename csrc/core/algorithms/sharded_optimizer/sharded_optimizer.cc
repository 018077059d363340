#include "core/algorithms/sharded_optimizer/sharded_optimizer.h"

namespace pdc {
namespace {

constexpr size_t kShardValues = 16;  // a shard is a multiple of this, if there are enough

Descent descent_of(const Spec& rule) {
  const auto of = [&](const char* name) { return rule["settings"][name].single(); };
  const auto kind = rule["kind"].one_of<Descent::Kind>({"sgd", "momentum", "nesterov", "adam"});
  return {kind, 0, of("l1"), of("l2"), of("beta1"), of("beta2"), of("epsilon"), 0, 0};
}

}  // namespace

ShardedOptimizer::ShardedOptimizer(Replica& replica, const Spec& spec)
    : GradAllReduce(replica, spec) {
  const Spec::List& rules = spec["updated_by"].items();
  std::vector<Shard::Parameter> own;
  for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    const size_t parameters = spec["buckets"].items()[bucket]["parameters"].items().size();
    const bool is_scattered = spec["scattered"].items().at(bucket).is_true();
    Cut& cut = cuts_.emplace_back(Cut{rules_.size(), parameters, is_scattered});
    for (size_t i = cut.first; i < cut.first + cut.parameters; ++i) {
      const auto whole = [&](const char* name) -> int { return rules.at(i)[name].whole(); };
      rules_.push_back({bucket, size_t(rules.at(i)["elements"].whole()), descent_of(rules[i]),
                        rules[i]["settings"]["shrink"].single(), whole("rate"), whole("factor"),
                        whole("skip")});
      cut.count += rules_[i].count;
    }
    cut.stride = divide_up(cut.count, host_.replicas() * kShardValues) * kShardValues;
    for (size_t i = cut.first, start = 0; i < rules_.size(); start += rules_[i++].count) {
      const auto inside = [&](size_t replicas_before) {
        return std::clamp(replicas_before * cut.stride, start, start + rules_[i].count) - start;
      };
      const size_t first = inside(host_.replica()), last = inside(host_.replica() + 1);
      own.push_back({wide_type(buckets_[bucket].dtype), rules_[i].count, first, last - first,
                     rules[i]["state"].texts()});
    }
  }
  for (const Spec& each : spec["normed"].items()) normed_.push_back(each.whole());

  host_.failing_all([&] {
    const auto store = device_.make_store(spec["offload_dir"].text());
    shard_.emplace(std::move(own), host_.replica(), host_.replicas(), store);
    for (size_t i = 0; store && accumulate_steps_ > 1 && i < buckets_.size(); ++i) {
      const size_t bytes = cuts_[i].count * size_of(wide_type(buckets_[i].dtype));
      buckets_[i].accumulator->swap_to(store, bytes);
    }
    if (store) store->open();
    shard_->set_to_zeros();
  });
  kernel_ = device_.make_descent_kernel(rules_.size());
  serve("show_shard", &ShardedOptimizer::show_shard);
  serve("clear_shard", &ShardedOptimizer::clear_shard);
  serve("settle_shard", &ShardedOptimizer::settle_shard);
  serve("share_norms", &ShardedOptimizer::share_norms);
  serve("update_shards", &ShardedOptimizer::update_shards);
}

Call ShardedOptimizer::call_on(Call::Kind kind, int bucket, const Tensors& tensors) const {
  Call call = call_for(kind, bucket);
  call.dtype = buckets_[bucket].dtype;
  call.count = cuts_[bucket].count;
  require_declared_size(buffer_over(tensors).bytes() == call.count * size_of(call.dtype));
  return call;
}

void ShardedOptimizer::await_bucket(size_t bucket) {
  if (cuts_[bucket].ticket) group_.wait(std::exchange(cuts_[bucket].ticket, 0));
}

void ShardedOptimizer::start(Operands& gradients, int bucket, bool reuse_memory) {
  Cut& cut = cuts_.at(bucket);
  if (!cut.is_scattered) return GradAllReduce::start(gradients, bucket, reuse_memory);
  cut.gradients = gradients.lend(bucket, gradients.size(), reuse_memory);
  if (!accumulate(bucket, cut.gradients)) return;
  const Call call = call_on(Call::Kind::kReduceScatter, bucket, cut.gradients);
  cut.ticket = send_by_rows(call, cut.gradients, cut.stride);
  if (cut.ticket) return;
  cut.ticket =
      group_.reduce_scatter(call, cut.gradients, cut.stride, waiting_for(bucket), weight());
}

void ShardedOptimizer::share_norms(Operands& norms) {
  const Tensor sums = device_.scratch(normed_.size() * sizeof(double), DType::kFloat64);
  for (size_t done = 0, next = 0; done < normed_.size(); done = next) {
    const size_t bucket = rules_[normed_[done]].bucket;
    Tensors gradients;
    for (; next < normed_.size() && rules_[normed_[next]].bucket == bucket; ++next) {
      const Tensor& whole = cuts_[bucket].gradients.at(normed_[next] - cuts_[bucket].first);
      const Shard::Parameter& own = shard_->parameters()[normed_[next]];
      gradients.push_back(is_due() ? whole.part(own.first, own.count) : whole);
    }
    await_bucket(bucket);
    device_.add_up_squares(gradients, sums.part(done, next - done));
  }
  const Call call = steps_.call(Call::Kind::kAllReduce, -1, Op::kSum);
  if (is_due()) group_.wait(group_.all_reduce(call, {sums}, Group::Waiting::kSoon));
  device_.set_scalars(sums, norms.all());
}

void ShardedOptimizer::update_shards(Operands& operands) {
  if (is_due()) host_.failing_all([&] { descend(operands.all()); });
  for (Cut& cut : cuts_) {
    cut.gradients.clear();
    // No rank has the whole mean, and a fetch must not show the mixture that is in its place.
    for (size_t i = 0; cut.is_scattered && i < cut.parameters; ++i) operands.clear(cut.first + i);
  }
}

void ShardedOptimizer::descend(const Tensors& operands) {
  Tensors gradients(operands.begin(), operands.begin() + rules_.size()), parameters;
  for (const Cut& cut : cuts_) {
    std::copy(cut.gradients.begin(), cut.gradients.end(), gradients.begin() + cut.first);
  }
  std::vector<const Tensor*> own{operands.data() + rules_.size()};
  for (const Rule& rule : rules_) own.push_back(own.back() + rule.operands());
  const Tensor* const scalars = own.back();

  std::map<int, bool> skips{{-1, false}};  // only loss scaling has any
  std::vector<DescentKernel::Step> steps;
  for (size_t i = 0; i < rules_.size(); ++i) {
    const Rule& rule = rules_[i];
    for (const Tensor& each : {parameters.emplace_back(*own[i]), gradients[i]}) {
      require_declared_size(each.dtype == buckets_[rule.bucket].dtype &&
                            each.count() == rule.count);
    }
    if (!skips.count(rule.skip)) {
      device_.on_host({scalars[rule.skip]}, [&](const Tensors& flag) {
        skips[rule.skip] = *flag[0].data;
        return false;
      });
    }
    if (skips[rule.skip]) continue;
    steps.push_back({i, rule.descent, rule.shrink, scalars + rule.rate,
                     rule.factor < 0 ? nullptr : scalars + rule.factor, own[i] + 1});
  }
  device_.require_near(parameters);
  kernel_->begin(steps);

  // A bucket travels while those after it are updated.
  size_t gathered = 0;
  const auto gather_before = [&](size_t end) {
    for (; gathered < end; ++gathered) {
      Cut& cut = cuts_[gathered];
      await_bucket(gathered);
      kernel_->launch();
      const auto first = parameters.begin() + cut.first;
      const Tensors its(first, first + cut.parameters);
      cut.ticket = group_.all_gather(call_on(Call::Kind::kAllGather, gathered, its), its,
                                     cut.stride, waiting_for(end - 1));
    }
  };
  shard_->update(sample_, [&](const Shard::Stretch& stretch) {
    const Rule& rule = rules_[stretch.parameter];
    host_.channel().check_usable();
    gather_before(rule.bucket);
    await_bucket(rule.bucket);
    if (skips[rule.skip]) return;
    const DType dtype = buckets_[rule.bucket].dtype;
    const size_t offset = stretch.first * size_of(dtype);
    kernel_->add(stretch.parameter,
                 {dtype, gradients[stretch.parameter].data + offset,
                  parameters[stretch.parameter].data + offset, stretch.values[0], stretch.values[1],
                  stretch.values[rule.descent.moments()]},
                 stretch.count);
  });
  gather_before(cuts_.size());
  for (size_t bucket = 0; bucket < cuts_.size(); ++bucket) await_bucket(bucket);
}

[[maybe_unused]] const bool kHasSharded = add_algorithm<ShardedOptimizer>("sharded_optimizer");

}  // namespace pdc
