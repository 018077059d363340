#include "core/kernels/checksum.h"
#include "cuda/kernels/checksum.h"
#include "cuda/kernels/lanes.h"

namespace pdc::gpu {
namespace {

struct Checksummed {
  const unsigned char* data;
  size_t count;  // of bytes
  uint64_t* sum;

  __device__ uint64_t word_at(size_t offset) const {
    uint64_t word = 0;
    for (size_t k = 0; k < sizeof word && offset + k < count; ++k) {
      word |= uint64_t{data[offset + k]} << 8 * k;
    }
    return word;
  }
};

struct AddTerms {
  static constexpr unsigned kCrew = kWarp;
  static constexpr size_t kLaneWords = 64, kSpan = kWarp * kLaneWords * sizeof(uint64_t);

  __device__ void operator()(const Checksummed& of, size_t first) const {
    const size_t own = first / sizeof(uint64_t) + lane_number();
    unsigned long long sum = 0;
    if (first + kSpan <= of.count && reinterpret_cast<uintptr_t>(of.data) % sizeof(uint64_t) == 0) {
      const auto* const words = reinterpret_cast<const uint64_t*>(of.data);
#pragma unroll 16
      for (size_t k = 0; k < kLaneWords; ++k) {
        sum += checksum_term(own + k * kWarp, words[own + k * kWarp]);
      }
    } else {
      for (size_t k = 0, at = own; k < kLaneWords && at * sizeof(uint64_t) < of.count; ++k) {
        sum += checksum_term(at, of.word_at(at * sizeof(uint64_t)));
        at += kWarp;
      }
    }
    sum = warp_sum(sum);
    if (lane_number() == 0) atomicAdd(reinterpret_cast<unsigned long long*>(of.sum), sum);
  }
};

}  // namespace

void add_checksums(cudaStream_t stream, const std::vector<Tensor>& tensors, uint64_t* sums) {
  std::vector<Checksummed> items;
  for (const Tensor& each : tensors)
    items.push_back({each.values<unsigned char>(), each.bytes, sums++});
  launch(stream, AddTerms{}, items);
}

}  // namespace pdc::gpu
