#include "core/algorithms/grad_all_reduce/momentum_first.h"

namespace pdc {
namespace {

MomentumRule momentum_rule(const Spec& rule) {
  using Kind = MomentumRule::Kind;
  const auto of = [&](const char* name) { return rule["settings"][name].single(); };
  const auto kind = rule["kind"].one_of<Kind>({"momentum", "codec momentum", "frozen adam"});
  return {kind,
          of("beta1"),
          of("beta2"),
          of("epsilon"),
          of(kind == Kind::kFrozenAdam ? "shrink" : "l2"),
          size_t(rule["rate"].whole())};
}

}  // namespace

MomentumFirst::MomentumFirst(Replica& replica, const Spec& spec) : GradAllReduce(replica, spec) {
  auto rule = spec["updated_by"].items().begin();
  for (const Spec& bucket : spec["buckets"].items()) {
    Update& update = updates_.emplace_back();
    while (update.rules.size() < bucket["parameters"].items().size()) {
      update.rules.push_back(momentum_rule(*rule++));
    }
    update.kernel = device_.make_momentum_kernel(update.rules);
  }
  serve("update_start", &MomentumFirst::start_raw);
  serve("update_wait", &MomentumFirst::wait_raw);
  serve("late_update_start", &MomentumFirst::start_late);
  serve("late_update_wait", &MomentumFirst::wait_late);
  serve("share_overflow", &MomentumFirst::share_overflow);
}

void MomentumFirst::resume(const std::vector<std::string_view>& sums) {
  GradAllReduce::resume(sums);
  for (Update& update : updates_) update.kernel->forget();
}

void MomentumFirst::begin_step(Operands& watched) {
  GradAllReduce::begin_step(watched);
  has_overflowed_ = false;
  for (Update& update : updates_) update.kernel->look_ahead();
}

void MomentumFirst::share_overflow(Operands& flag) {
  device_.on_host(flag.all(), [&](const Tensors& values) {
    bool& verdict = *values.at(0).values<bool>();
    if (replaces_optimizer()) {
      float any = verdict;
      Call call = call_for(Call::Kind::kAllReduce);
      call.dtype = DType::kFloat32;
      host_.run(call, Buffer(&any, sizeof any));
      verdict = any > 0;
    }
    has_overflowed_ |= verdict;
    is_spoiled_ |= verdict;
    return verdict;
  });
}

void MomentumFirst::start_update(int bucket, Tensors gradients, const Operands& operands) {
  if (!updates_now()) return;
  Update& update = updates_[bucket];
  update.gradients = std::move(gradients);
  const Tensors state = operands.slice(update.rules.size(), operands.size());
  before_sending(bucket, update, state);
  const Compressor::Setup& codecs = compressor_->setup();
  update.kernel->prepare(update.gradients, state, codecs.steps, codecs.warmup_steps);
  compressor_->start(call_for(Call::Kind::kAllReduce, bucket), bucket, update.gradients,
                     waiting_for(bucket));
}

void MomentumFirst::start_raw(Operands& operands, int bucket, bool reuse_memory) {
  const Tensors gradients = operands.lend(bucket, updates_.at(bucket).rules.size(), reuse_memory);
  send(bucket, gradients);
  start_update(bucket, gradients, operands);
}

void MomentumFirst::start_late(Operands& operands, int bucket) {
  if (!updates_now()) return;
  start_update(bucket, operands.lend(bucket, updates_.at(bucket).rules.size(), false), operands);
}

void MomentumFirst::wait_raw(Operands& operands, int bucket) {
  wait(operands, bucket);
  wait_late(operands, bucket);
}

void MomentumFirst::wait_late(Operands& operands, int bucket) {
  if (!updates_now()) return;
  Update& update = updates_.at(bucket);
  // In an elastic job any of them might make the run void.
  for (int each = 0; each < int(updates_.size()); ++each) {
    const bool is_needed = rounds_.is_elastic() && !updates_[each].gradients.empty();
    if (each == bucket || is_needed) compressor_->wait(each);
  }
  update.kernel->apply(std::exchange(update.gradients, {}),
                       operands.slice(update.rules.size(), operands.size()));
  operands.take_back(bucket);
}

[[maybe_unused]] const bool kHasMomentumFirst = add_algorithm<MomentumFirst>("momentum_first");

}  // namespace pdc
