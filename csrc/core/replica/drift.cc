#include "core/replica/drift.h"

#include <cmath>

#include "core/base/error.h"
#include "core/kernels/digest.h"

namespace pdc {
namespace {

constexpr uint64_t kInterval = 100;
constexpr size_t kCompareBytes = 4 << 20;
constexpr int kFeedsCompared = 4;

// Relative to a tensor's largest value: what different processors' rounding can add up to
// between two checks. Half floats are computed in float32, so they differ by a last bit at times.
double rounding_allowance(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return 0x1p-9;
    case DType::kBFloat16:
      return 0x1p-6;
    case DType::kFloat32:
      return 0x1p-16;
    default:
      return 0x1p-45;
  }
}

template <typename T>
void take_from_first(HostGroup& host, Call call, T* values, size_t count) {
  call.root = host.first_active();
  host.run(call, Buffer(values, count * sizeof(T)));
}

// Leaves in each flag the number of replicas that had set it.
void share_flags(HostGroup& host, Call call, std::vector<float>& flags) {
  call.dtype = DType::kFloat32;
  host.run(call, Buffer(flags.data(), flags.size() * sizeof(float)));
}

// Whether this replica's values are further from the first's than `allowance` times the largest.
bool differs_from_first(HostGroup& host, const Call& call, const Tensor& tensor, double allowance) {
  double largest = 0, difference = 0;
  std::vector<char> reference;
  for (size_t offset = 0; offset < tensor.bytes; offset += kCompareBytes) {
    const char* own = tensor.data + offset;
    reference.assign(own, own + std::min(kCompareBytes, tensor.bytes - offset));
    take_from_first(host, call, reference.data(), reference.size());
    if (allowance == 0) {
      if (std::memcmp(own, reference.data(), reference.size()) != 0) difference = INFINITY;
      continue;
    }
    with_float_type(tensor.dtype, [&](auto type) {
      using T = decltype(type);
      for (size_t i = 0; i < reference.size() / sizeof(T); ++i) {
        const double theirs = static_cast<Wide<T>>(reinterpret_cast<T*>(reference.data())[i]);
        const double ours = static_cast<Wide<T>>(reinterpret_cast<const T*>(own)[i]);
        if (std::isfinite(theirs)) largest = std::max(largest, std::abs(theirs));
        if (ours == theirs || (std::isnan(ours) && std::isnan(theirs))) continue;
        const double gap = std::abs(ours - theirs);
        difference = std::isnan(gap) ? INFINITY : std::max(difference, gap);
      }
    });
  }
  return difference > allowance * largest;
}

}  // namespace

void DriftCheck::count_step() {
  ++steps_;
  is_due_ |= steps_ < kInterval ? (steps_ & (steps_ - 1)) == 0 : steps_ % kInterval == 0;
}

bool DriftCheck::note_feed(uint64_t hash) {
  if (feeds_ == kFeedsCompared) return false;
  fed_ = mix(fed_, hash);
  return ++feeds_ < kFeedsCompared;
}

void DriftCheck::note_update(const Tensors& variables) {
  after_update_ = device_.checksums(variables, Device::Extent::kSample);
}

void DriftCheck::note_digests(size_t variable, uint64_t before, uint64_t after) {
  digests_.resize(names_.size());
  std::optional<Followed>& known = digests_.at(variable);
  uint64_t changes = known ? known->changes : 0;
  if (known && known->as_left != before) changes = mix(changes, before) | 1;
  known = {after, changes};
}

bool DriftCheck::was_set(size_t variable, const char* data, size_t bytes) const {
  if (has_mended_ || variable >= digests_.size() || !digests_[variable]) return false;
  const Followed& known = *digests_[variable];
  Digest now;
  now.add(data, bytes);
  return known.changes != 0 || known.as_left != now.value();
}

void DriftCheck::offer_sample(uint64_t step, const Tensors& variables) {
  const std::vector<uint64_t> own = device_.checksums(variables, Device::Extent::kSample);
  uint64_t sample = 0;
  for (size_t i = 0; i < own.size(); ++i) {
    if (after_update_.empty() || own[i] != after_update_[i]) sample = mix(sample + i, own[i]);
  }
  for (size_t i = 0; i < digests_.size(); ++i) {
    if (digests_[i] && digests_[i]->changes) sample = mix(sample + i, digests_[i]->changes);
  }
  host_.channel().tally().add_sample(step, sample);
  sampled_step_ = step;
  sampled_ = variables;
}

void DriftCheck::heed_samples() {
  const uint64_t step = std::exchange(sampled_step_, 0);
  const Tensors variables = std::exchange(sampled_, {});
  if (host_.channel().tally().known(step) == Tally::kUnequal) compare(step, variables);
}

bool DriftCheck::compare_if_due(uint64_t step, const Tensors& variables) {
  if (!is_due_ || host_.replicas() == 1) return false;
  compare(step, variables);
  return true;
}

void DriftCheck::compare(uint64_t step, const Tensors& variables) {
  is_due_ = true;
  Call call{Call::Kind::kDriftCheck};
  call.op = Op::kSum;
  call.step = step;
  std::vector<uint64_t> own = device_.checksums(variables, Device::Extent::kWhole);
  own.push_back(fed_);
  std::vector<uint64_t> first = own;
  take_from_first(host_, call, first.data(), first.size());
  std::vector<float> suspect(own.size());
  for (size_t i = 0; i < variables.size(); ++i) suspect[i] = own[i] != first[i];
  // The last one counts the replicas that have been fed what the first has.
  const bool compares_feeds = feeds_ == kFeedsCompared && !std::exchange(has_compared_feeds_, true);
  suspect.back() = compares_feeds && own.back() == first.back();
  share_flags(host_, call, suspect);
  if (suspect.back() == host_.replicas() && host_.replica() == 0) {
    log(text("all ", host_.replicas(), " replicas were fed the same data in their first ",
             kFeedsCompared, " runs, so the job learns no more than one would. Give each its own ",
             "share: batch[plan.rank :: plan.size], a DistributedBatchSampler, or its own files."));
  }
  suspect.pop_back();
  if (std::any_of(suspect.begin(), suspect.end(), [](float flag) { return flag > 0; })) {
    device_.on_host(variables, [&](const Tensors& values) {
      judge(call, values, suspect);
      return true;
    });
  }
  is_due_ = false;
  were_equal_ = true;
  digests_.clear();
}

void DriftCheck::report(uint64_t step, size_t variable, const std::string& finding) const {
  throw CommunicationError(text(
      "the replicas have drifted apart: before step ", step, ", `", names_.at(variable), "` ",
      finding,
      ". After one rank has loaded or set weights, call broadcast_parameters(plan) on every "
      "rank; in a fleet script, plan_of() is the plan. Step a learning-rate scheduler on every "
      "rank alike, and give all the same optimizer."));
}

void DriftCheck::judge(const Call& call, const Tensors& variables,
                       const std::vector<float>& suspect) {
  std::vector<size_t> to_mend;
  for (size_t turn = 0; turn < variables.size(); ++turn) {
    // Constants first: if the learning rate differs, it is why the parameters do.
    const size_t i = (trained_ + turn) % variables.size();
    if (suspect[i] == 0) continue;
    const Tensor& tensor = variables[i];
    // The second counts the replicas that have not run out inside join().
    std::vector<float> set{float(was_set(i, tensor.data, tensor.bytes)), 1};
    share_flags(host_, call, set);
    const bool is_set_alike = set[0] == 0 || set[0] == set[1];
    const bool was_updated =
        i < trained_ && were_equal_ && tensor.dtype != DType::kByte && is_set_alike;
    std::vector<float> apart(host_.replicas());
    apart[host_.replica()] =
        differs_from_first(host_, call, tensor, was_updated ? rounding_allowance(tensor.dtype) : 0);
    share_flags(host_, call, apart);
    const auto odd = std::find_if(apart.begin(), apart.end(), [](float flag) { return flag > 0; });
    if (odd != apart.end()) {
      report(call.step, i,
             text("differs between ", host_.name(host_.first_active()), " and ",
                  host_.name(odd - apart.begin())));
    }
    if (was_updated) to_mend.push_back(i);
  }

  for (size_t i : to_mend) take_from_first(host_, call, variables[i].data, variables[i].bytes);
  if (!to_mend.empty() && !std::exchange(has_mended_, true)) {
    log(text(
        "`", names_.at(to_mend[0]), "` differed between ranks by rounding alone, as it can on ",
        "hosts with different processors. Rank 0's values are taken, now and whenever it recurs."));
  }
}

}  // namespace pdc
