#include "core/kernels/checksum.h"

#include <cstring>

#include "core/kernels/avx2.h"

namespace pdc {

uint64_t checksum(const char* data, size_t bytes) {
  constexpr size_t kLineWords = 8;
  const size_t words = bytes / sizeof(uint64_t);
  uint64_t sum = 0;
  const auto add = [&](size_t index, size_t length) {
    uint64_t word = 0;
    std::memcpy(&word, data + index * sizeof word, length);
    sum += checksum_term(index, word);
  };
  size_t index = 0;
  for (; index + kLineWords <= words; index += kLineWords) {
    prefetch_ahead(data + index * sizeof(uint64_t));
    for (size_t k = 0; k < kLineWords; ++k) add(index + k, sizeof(uint64_t));
  }
  for (; index < words; ++index) add(index, sizeof(uint64_t));
  if (const size_t rest = bytes % sizeof(uint64_t)) add(words, rest);
  return sum;
}

uint64_t sampled_checksum(const char* data, size_t bytes) {
  constexpr size_t kStretches = 8, kStretchBytes = 32;
  char sample[kStretches * kStretchBytes];
  if (bytes <= sizeof sample) return checksum(data, bytes);
  for (size_t i = 0; i < kStretches; ++i) {
    const size_t offset = (bytes - kStretchBytes) * i / (kStretches - 1);
    std::memcpy(sample + i * kStretchBytes, data + offset, kStretchBytes);
  }
  return checksum(sample, sizeof sample);
}

}  // namespace pdc
