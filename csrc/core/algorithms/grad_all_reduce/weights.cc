#include "core/algorithms/grad_all_reduce/weights.h"

namespace pdc {
namespace {

// Between these, no sum or ratio of weights overflows, and none comes near kNoData.
constexpr double kLeastWeight = 1e-15, kMostWeight = 1e15;

}  // namespace

Weights::Weights(HostGroup& host, const Spec& spec, bool asks)
    : host_(host),
      runs_(spec["accumulate_steps"].whole()),
      asks_(asks),
      can_differ_(spec["weighting"]["source"].text() != "none" && host.replicas() > 1),
      are_counted_(spec["weighting"]["number"].is_none()),
      cross_(spec["weighting"]["crosses"].is_true() && can_differ_),
      number_(spec["weighting"]["number"].number()),
      wants_to_log_(spec["weighting"]["source"].text() == "loss" && host.thread() == 0) {}

void Weights::note(double count, bool is_due, const Call& call) {
  if (!(count >= 0 && count <= kMostWeight)) {
    host_.channel().fail(text(
        "in step ", call.step, ", the weight of ", host_.name(host_.replica()), " is ", count,
        ", but must be from 0 to 1e15. plan.explain() says where it comes from. Check that count, "
        "or pass weight=1 to transpile() for a plain mean."));
  }
  if (count > 0) count = std::max(count, kLeastWeight);
  if (cross_) {
    is_due_ = is_due;
    return ask(std::max(count, kNoData), call);
  }
  add_run(count, is_due);
  if (is_due && asks_ && can_differ_) ask(own(), call);
}

void Weights::add_run(double count, bool is_due) {
  if (stays_plain_) count = 1;
  // If no run of any replica has data, the last ones stand for what one process would compute.
  if (count == 0 && is_due && unit_ == 0) count = kNoData;
  if (unit_ == 0) unit_ = count;
  were_unequal_ |= count != unit_ || (count == 0 && !is_due);
  total_ += factor_ = count > 0 ? count / unit_ : 0;
}

void Weights::ask(double weight, const Call& call) {
  asked_ = std::make_shared<std::vector<double>>(host_.replicas());
  asked_->at(host_.replica()) = weight;
  asking_ = host_.start({call.kind, DType::kFloat64, -1, -1, Op::kSum, call.step},
                        Buffer(asked_->data(), asked_->size() * sizeof(double)), asked_,
                        Team::Waiting::kSoon);
}

std::vector<double> Weights::answers() {
  host_.wait(*std::exchange(asking_, std::nullopt));
  return std::move(*asked_);
}

// Each replica's gradient then has its own part of every loss, and all have the same weight.
double Weights::seed() {
  if (!asking_) return answer_;
  std::vector<double> weights = answers();
  // Ranks that have run out inside join() give 0.
  const int own = host_.replica() - std::count(&weights[0], &weights[host_.replica()], 0);
  weights.erase(std::remove(weights.begin(), weights.end(), 0), weights.end());
  Weighing weighing{};
  weighing.settle(weights);
  were_unequal_ |= !weighing.factors.empty();
  add_run(weighing.weight < kLeastWeight / host_.replicas() ? 0 : weighing.weight, is_due_);
  return answer_ = stays_plain_ ? 1 : weighing.factor_of(own);
}

double Weights::share() {
  if (cross_ || !can_differ_) return 1;
  if (!asking_) return answer_;
  Weighing weighing{};
  weighing.settle(answers());
  were_unequal_ |= !weighing.factors.empty();
  return answer_ = weighing.factor_of(host_.replica());
}

void Weights::end_update(bool were_unequal) {
  if (wants_to_log_ && (were_unequal || were_unequal_)) {
    static std::once_flag once;  // an elastic job has new replicas after each change
    std::call_once(
        once, log,
        "the batches have unequal counts, so each gradient is weighed by its own, as in one "
        "process. If your loss already corrects for that, pass weight=1 to transpile() or "
        "compile().");
    wants_to_log_ = false;
  }
  unit_ = total_ = 0;
  stays_plain_ = were_unequal_ = false;
}

std::string Weights::state() const {
  const double both[] = {unit_, total_};
  return {reinterpret_cast<const char*>(both), stays_plain_ ? 0 : sizeof both};
}

void Weights::resume(std::string_view state, int runs) {
  double both[] = {runs > 0 ? 1.0 : 0.0, static_cast<double>(runs)};
  state.copy(reinterpret_cast<char*>(both), sizeof both);
  unit_ = both[0];
  total_ = both[1];
  stays_plain_ = runs > 0 && state.empty();
}

}  // namespace pdc
