#pragma once

#include <vector>

#include "core/control/channel.h"

namespace pdc {

// Zeroed memory that the ranks of one host share. It has no name in any file system: the first
// rank hands the others its descriptor. So the kernel frees it however the ranks end, and the size
// of /dev/shm does not matter.
class ShmSegment {
 public:
  // All of `ranks` must call this together.
  ShmSegment(Channel& channel, const std::vector<int>& ranks, size_t bytes);
  ShmSegment(const ShmSegment&) = delete;
  ShmSegment& operator=(const ShmSegment&) = delete;
  ~ShmSegment();

  char* data() const { return data_; }

 private:
  char* data_;
  const size_t bytes_;
};

}  // namespace pdc
