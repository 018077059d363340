#pragma once

#include "core/kernels/avx2.h"

namespace pdc {

// While one lives, this thread takes subnormal floats for zero, or does not. All replicas must
// compute alike, whatever mode the framework has left their threads in.
template <bool kFlushes>
class SubnormalMode {
#if defined(__x86_64__)
 public:
  SubnormalMode() { _mm_setcsr(kFlushes ? before_ | kBits : before_ & ~kBits); }
  ~SubnormalMode() { _mm_setcsr(before_); }
  SubnormalMode(const SubnormalMode&) = delete;

 private:
  static constexpr unsigned kBits = _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON;
  const unsigned before_ = _mm_getcsr();
#endif
};

// A velocity that no gradient feeds decays into them and stays there, where arithmetic is many
// times slower.
using NoSubnormals = SubnormalMode<true>;
using WithSubnormals = SubnormalMode<false>;

}  // namespace pdc
