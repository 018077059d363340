#include "core/replica/fused_update.h"

#include "core/kernels/digest.h"

namespace pdc {
namespace {

struct FusedSettings {
  float beta1, beta2, epsilon, l1, l2, shrink;
};

struct FusedPlaces {
  int kind;
  int watched;  // the parameter's number in the drift check, or -1
  // Among the operands, or -1. The moments follow the parameter, and the powers of beta them.
  int parameter, gradient, rate, factor, skip;
};

template <typename Record, typename Field>
Record record_in(const std::vector<Field>& fields, size_t number) {
  Record record;
  std::memcpy(&record, &fields.at(number * sizeof record / sizeof(Field)), sizeof record);
  return record;
}

struct FusedStep {
  DescentKernel::Step step;
  const Tensor *state, *gradient;
  int watched;

  bool fits() const {
    const size_t moments = step.descent.moments();
    const auto is_alike = [&](const Tensor& each) {
      return each.dtype == gradient->dtype && each.bytes == gradient->bytes;
    };
    const auto is_scalar = [](const Tensor& each) { return is_float(each.dtype) && each.bytes; };
    return wide_type(gradient->dtype) == gradient->dtype && is_float(gradient->dtype) &&
           std::all_of(state, state + 1 + moments, is_alike) && is_scalar(*step.rate) &&
           std::all_of(step.powers, step.powers + (moments == 2 ? 2 : 0), is_scalar);
  }

  // From that byte on.
  DescentValues values(size_t at) const {
    const auto moment = [&](size_t i) {
      return i <= step.descent.moments() ? state[i].data + at : nullptr;
    };
    return {gradient->dtype, gradient->data + at, state->data + at, moment(1), moment(2), nullptr};
  }

  void run(Replica* replica) const {
    const Descent descent = advance(step);
    const bool is_watched = replica && watched >= 0 && replica->host().replicas() > 1;
    Digests digests;
    for (size_t at = 0, bytes; at < gradient->bytes; at += bytes) {
      bytes = gradient->bytes - at;
      if (replica) bytes = replica->algorithm().await(gradient->data + at, bytes);
      const size_t count = bytes / size_of(gradient->dtype);
      is_watched ? descend(descent, values(at), count, digests)
                 : descend(descent, values(at), count);
    }
    if (!is_watched) return;
    replica->drift().note_digests(watched, digests.before.value(), digests.after.value());
  }
};

std::vector<FusedStep> fused_steps(const FusedRules& rules, const Tensors& operands) {
  const auto at = [&](int place) { return place < 0 ? nullptr : &operands.at(place); };
  std::vector<FusedStep> steps;
  for (size_t i = 0; i < rules.names.size(); ++i) {
    const auto of = record_in<FusedSettings>(rules.settings, i);
    const auto places = record_in<FusedPlaces>(rules.places, i);
    const auto kind = static_cast<Descent::Kind>(places.kind);
    const Descent descent{kind, 0, of.l1, of.l2, of.beta1, of.beta2, of.epsilon, 0, 0};
    const Tensor* const state = at(places.parameter);
    const FusedStep step{
        {i, descent, of.shrink, at(places.rate), at(places.factor), state + 1 + descent.moments()},
        state,
        at(places.gradient),
        places.watched};
    if (!step.fits()) {
      throw CommunicationError(text(
          "`", rules.names[i], "` or its optimizer's state has another size or dtype than the ",
          "program declares. Load or set it with the declared ones. A file from a sharded job ",
          "has only a part of that state: use its checkpoint."));
    }
    if (places.skip < 0 || !*at(places.skip)->data) steps.push_back(step);
  }
  return steps;
}

}  // namespace

void update_fused(const FusedRules& rules, const Tensors& operands, Replica* replica) {
  if (replica && replica->rounds().is_void()) return;
  std::vector<FusedStep> steps;
  const auto read = [&] { steps = fused_steps(rules, operands); };
  replica ? replica->host().failing_all(read) : read();
  // Large tables arrive first, and the rest of their bucket travels while they are updated.
  std::stable_sort(steps.begin(), steps.end(), [](const FusedStep& left, const FusedStep& right) {
    return left.gradient->bytes > right.gradient->bytes;
  });
  for (const FusedStep& each : steps) each.run(replica);
}

}  // namespace pdc
