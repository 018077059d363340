#include "core/training/drift.h"

#include <cmath>
#include <string_view>

#include "core/base/error.h"

namespace pdc {
namespace {

constexpr uint64_t kInterval = 100;
constexpr size_t kCompareBytes = 4 << 20;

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
void take_from_rank_0(Communicator& communicator, Call call, T* values, size_t count) {
  call.root = 0;
  communicator.run(call, Buffer(values, count * sizeof(T)));
}

// Leaves a flag above zero on all ranks if any rank had set it.
void share_flags(Communicator& communicator, Call call, std::vector<float>& flags) {
  call.dtype = DType::kFloat32;
  communicator.run(call, Buffer(flags.data(), flags.size() * sizeof(float)));
}

// Whether this rank's values are further from rank 0's than `allowance` times the largest.
bool differs_from_rank_0(Communicator& communicator, const Call& call, const Tensor& tensor,
                         double allowance) {
  double largest = 0, difference = 0;
  std::vector<char> reference;
  for (size_t offset = 0; offset < tensor.bytes; offset += kCompareBytes) {
    const char* own = tensor.data + offset;
    reference.assign(own, own + std::min(kCompareBytes, tensor.bytes - offset));
    take_from_rank_0(communicator, call, reference.data(), reference.size());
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

void DriftCheck::before_step(Communicator& communicator, uint64_t step,
                             const std::vector<Tensor>& variables) {
  const uint64_t next = steps_ + 1;
  if (next < kInterval ? (next & (next - 1)) == 0 : next % kInterval == 0) {
    Call call;
    call.kind = Call::Kind::kDriftCheck;
    call.step = step;
    compare(communicator, call, variables);
  }
  steps_ = next;
}

void DriftCheck::compare(Communicator& communicator, Call call,
                         const std::vector<Tensor>& variables) {
  std::vector<uint64_t> own;
  for (const Tensor& tensor : variables) {
    own.push_back(std::hash<std::string_view>()({tensor.data, tensor.bytes}));
  }
  std::vector<uint64_t> first = own;
  take_from_rank_0(communicator, call, first.data(), first.size());
  std::vector<float> suspect(own.size());
  for (size_t i = 0; i < own.size(); ++i) suspect[i] = own[i] != first[i];
  share_flags(communicator, call, suspect);

  const Job& job = communicator.channel().job();
  std::vector<size_t> to_mend;
  for (size_t turn = 0; turn < variables.size(); ++turn) {
    // Constants first: if the learning rate differs, it is why the parameters do.
    const size_t i = (trained_ + turn) % variables.size();
    if (suspect[i] == 0) continue;
    const Tensor& tensor = variables[i];
    const bool was_updated = i < trained_ && steps_ > 0 && tensor.dtype != DType::kByte;
    std::vector<float> apart(job.size());
    apart[job.rank] = differs_from_rank_0(communicator, call, tensor,
                                          was_updated ? rounding_allowance(tensor.dtype) : 0);
    share_flags(communicator, call, apart);
    const auto odd = std::find_if(apart.begin(), apart.end(), [](float flag) { return flag > 0; });
    if (odd != apart.end()) {
      throw CommunicationError(text(
          "the replicas have drifted apart: before step ", call.step, ", `", names_.at(i),
          "` differs between rank 0 and rank ", odd - apart.begin(),
          ". After one rank has loaded or set weights, call broadcast_parameters(plan) on every "
          "rank. Step a learning-rate scheduler on every rank alike."));
    }
    if (was_updated) to_mend.push_back(i);
  }

  for (size_t i : to_mend)
    take_from_rank_0(communicator, call, variables[i].data, variables[i].bytes);
  if (!to_mend.empty() && !std::exchange(warned_, true)) {
    log(text(
        "`", names_.at(to_mend[0]), "` differed between ranks by rounding alone, as it can on ",
        "hosts with different processors. Rank 0's values are taken, now and whenever it recurs."));
  }
}

}  // namespace pdc
