// A checksum that is cheap enough to take in passing, from lines that a kernel reads anyway.
#pragma once

#include <cstring>

#include "core/kernels/avx2.h"
#include "core/kernels/checksum.h"

namespace pdc {

// Each step is one to one, so a change within one 32-bit word always shows.
class Digest {
 public:
  [[gnu::always_inline]] void add_line(const void* line) {
    mix_in(low_, static_cast<const char*>(line));
    mix_in(high_, static_cast<const char*>(line) + sizeof(Words));
  }

  // Only the last of a tensor's parts may end inside a line.
  void add(const char* data, size_t bytes) {
    for (; bytes >= kLineBytes; data += kLineBytes, bytes -= kLineBytes) add_line(data);
    rest_ += checksum(data, bytes);
  }

  uint64_t value() const {
    const Words both[] = {low_, high_};
    return mix(checksum(reinterpret_cast<const char*>(both), sizeof both), rest_);
  }

 private:
  using Words = uint32_t __attribute__((vector_size(kLineBytes / 2)));

  [[gnu::always_inline]] static void mix_in(Words& sum, const char* data) {
    Words words;
    std::memcpy(&words, data, sizeof words);
    sum = (sum ^ words) * 0x9e3779b1;
    sum ^= sum >> 15;
  }

  Words low_{}, high_{};
  uint64_t rest_ = 0;
};

// Of a parameter, as an update has found it and left it.
struct Digests {
  Digest before, after;
};

}  // namespace pdc
