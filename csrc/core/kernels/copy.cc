#include "core/kernels/copy.h"

#include <algorithm>
#include <cstdint>

#include "core/kernels/avx2.h"

namespace pdc {
namespace {

void swap_bytes(char* box, const char* in, char* out, size_t begin, size_t end) {
  if (out) std::copy(box + begin, box + end, out + begin);
  if (in) std::copy(in + begin, in + end, box + begin);
}

#if defined(__x86_64__)

// Into the second cache, which can wait for many more lines at once than the first.
PDC_AVX2 void prefetch_from_afar(const char* now) {
  __builtin_prefetch(now + 2 * kAheadBytes, 0, 2);
}

template <bool kRefills, Stores kStores>
PDC_AVX2 void move_lines(char* from, const char* in, char* out, size_t bytes) {
  const size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(out) % kLineBytes);
  swap_bytes(from, in, out, 0, head);
  size_t at = head;
  for (; at + kLineBytes <= bytes; at += kLineBytes) {
    if (kRefills || kStores == Stores::kCached) {
      __builtin_prefetch(from + at + kAheadBytes, 1);
    } else {
      prefetch_from_afar(from + at);
    }
    if (kRefills) prefetch_from_afar(in + at);
    if (kStores == Stores::kCached) __builtin_prefetch(out + at + kAheadBytes, 1);
    for (size_t half = at; half < at + kLineBytes; half += sizeof(__m256i)) {
      auto* const source = reinterpret_cast<__m256i*>(from + half);
      auto* const target = reinterpret_cast<__m256i*>(out + half);
      const __m256i taken = _mm256_loadu_si256(source);
      if (kRefills) {
        _mm256_storeu_si256(source,
                            _mm256_loadu_si256(reinterpret_cast<const __m256i*>(in + half)));
      }
      kStores == Stores::kStreamed ? _mm256_stream_si256(target, taken)
                                   : _mm256_store_si256(target, taken);
    }
  }
  if (kStores == Stores::kStreamed) _mm_sfence();
  swap_bytes(from, in, out, at, bytes);
}

#else

template <bool kRefills, Stores kStores>
void move_lines(char* from, const char* in, char* out, size_t bytes) {
  swap_bytes(from, in, out, 0, bytes);
}

#endif

template <bool kRefills>
void take_lines(char* box, const char* in, char* out, size_t bytes, Stores stores) {
  if (stores == Stores::kCached) return move_lines<kRefills, Stores::kCached>(box, in, out, bytes);
  move_lines<kRefills, Stores::kStreamed>(box, in, out, bytes);
}

}  // namespace

void swap_box(char* box, const char* in, char* out, size_t bytes, Stores stores) {
  if (!out || !has_avx2()) return swap_bytes(box, in, out, 0, bytes);
  (in ? take_lines<true> : take_lines<false>)(box, in, out, bytes, stores);
}

void copy_piece(const char* in, char* out, size_t bytes, Stores stores) {
  if (in == out) return;
  if (stores == Stores::kCached || !has_avx2()) return (void)std::copy_n(in, bytes, out);
  move_lines<false, Stores::kStreamed>(const_cast<char*>(in), nullptr, out, bytes);
}

}  // namespace pdc
