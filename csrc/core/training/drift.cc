#include "core/training/drift.h"

#include <cmath>
#include <numeric>
#include <string_view>

#include "core/base/error.h"
#include "core/base/hash.h"

namespace pdc {
namespace {

constexpr uint64_t kInterval = 100;
constexpr size_t kCompareBytes = 4 << 20;
constexpr size_t kSamplePlaces = 8, kSampleBytes = 32;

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
void take_from_first(Seat& seat, Call call, T* values, size_t count) {
  call.root = seat.first_active();
  seat.run(call, Buffer(values, count * sizeof(T)));
}

// Leaves a flag above zero on all replicas if any had set it.
void share_flags(Seat& seat, Call call, std::vector<float>& flags) {
  call.dtype = DType::kFloat32;
  seat.run(call, Buffer(flags.data(), flags.size() * sizeof(float)));
}

// Whether this replica's values are further from the first's than `allowance` times the largest.
bool differs_from_first(Seat& seat, const Call& call, const Tensor& tensor, double allowance) {
  double largest = 0, difference = 0;
  std::vector<char> reference;
  for (size_t offset = 0; offset < tensor.bytes; offset += kCompareBytes) {
    const char* own = tensor.data + offset;
    reference.assign(own, own + std::min(kCompareBytes, tensor.bytes - offset));
    take_from_first(seat, call, reference.data(), reference.size());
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

std::vector<Tensor> DriftCheck::samples_of(const std::vector<Tensor>& variables) {
  std::vector<Tensor> samples;
  samples.reserve(kSamplePlaces * variables.size());
  for (const Tensor& tensor : variables) {
    const size_t bytes = std::min(kSampleBytes, tensor.bytes);
    for (size_t place = 0; place < kSamplePlaces; ++place) {
      char* const data = tensor.data + (tensor.bytes - bytes) * place / (kSamplePlaces - 1);
      samples.push_back({data, bytes, DType::kByte, nullptr, tensor.device});
    }
  }
  return samples;
}

uint64_t DriftCheck::hash_of(const Tensor* first, const Tensor* last) {
  return std::accumulate(first, last, uint64_t{0}, [](uint64_t hash, const Tensor& each) {
    return mix(hash, std::hash<std::string_view>()({each.data, each.bytes}));
  });
}

bool DriftCheck::compare(Seat& seat, uint64_t step, const std::vector<Tensor>& variables) {
  Call call{Call::Kind::kDriftCheck};
  call.step = step;
  std::vector<uint64_t> own;
  for (const Tensor& tensor : variables) {
    own.push_back(std::hash<std::string_view>()({tensor.data, tensor.bytes}));
  }
  std::vector<uint64_t> first = own;
  take_from_first(seat, call, first.data(), first.size());
  std::vector<float> suspect(own.size());
  for (size_t i = 0; i < own.size(); ++i) suspect[i] = own[i] != first[i];
  share_flags(seat, call, suspect);

  std::vector<size_t> to_mend;
  for (size_t turn = 0; turn < variables.size(); ++turn) {
    // Constants first: if the learning rate differs, it is why the parameters do.
    const size_t i = (trained_ + turn) % variables.size();
    if (suspect[i] == 0) continue;
    const Tensor& tensor = variables[i];
    const bool was_updated = i < trained_ && were_equal_ && tensor.dtype != DType::kByte;
    std::vector<float> apart(seat.replicas());
    apart[seat.replica()] =
        differs_from_first(seat, call, tensor, was_updated ? rounding_allowance(tensor.dtype) : 0);
    share_flags(seat, call, apart);
    const auto odd = std::find_if(apart.begin(), apart.end(), [](float flag) { return flag > 0; });
    if (odd != apart.end()) {
      throw CommunicationError(text(
          "the replicas have drifted apart: before step ", call.step, ", `", names_.at(i),
          "` differs between ", seat.name(seat.first_active()), " and ",
          seat.name(odd - apart.begin()),
          ". After one rank has loaded or set weights, call broadcast_parameters(plan) on every "
          "rank. Step a learning-rate scheduler on every rank alike."));
    }
    if (was_updated) to_mend.push_back(i);
  }

  for (size_t i : to_mend) take_from_first(seat, call, variables[i].data, variables[i].bytes);
  if (!to_mend.empty() && !std::exchange(warned_, true)) {
    log(text(
        "`", names_.at(to_mend[0]), "` differed between ranks by rounding alone, as it can on ",
        "hosts with different processors. Rank 0's values are taken, now and whenever it recurs."));
  }
  is_due_ = false;
  were_equal_ = true;
  return !to_mend.empty();
}

}  // namespace pdc
