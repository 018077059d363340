#pragma once

#include <vector>

#include "core/collectives/pieces.h"
#include "core/collectives/shm_counter.h"
#include "core/collectives/shm_segment.h"

namespace pdc {

// Collectives among the ranks of one host, through a fixed amount of shared memory.
//
// Every ordered pair of ranks has a small ring of boxes. The sender fills a box, the owner of the
// piece overwrites it with the result, and the sender empties it and fills it again. So the same
// few cache lines go back and forth, and the caller's data is read once and written once.
class ShmGroup {
 public:
  // `round_bytes` is how much of the buffer one round covers.
  ShmGroup(Channel& channel, std::vector<int> ranks, size_t round_bytes);

  void run(const Call& call, const Buffer& buffer, const Merge& merge);

 private:
  struct Desk {
    ShmCounter posted;  // rounds for which this rank has filled its boxes
    ShmCounter merged;  // rounds for which it has written its results
    // By parity: a rank can be one collective ahead of the slowest, but not two.
    Call calls[2];
  };

  Desk& desk(int member) const { return reinterpret_cast<Desk*>(segment_.data())[member]; }
  char* box(int sender, int owner, size_t round) const;
  void await_all(ShmCounter Desk::* counter, size_t round);

  Channel& channel_;
  const std::vector<int> ranks_;
  const int size_;
  const int me_;
  const size_t box_bytes_;
  ShmSegment segment_;
  uint32_t rounds_before_ = 0;
  size_t collectives_ = 0;
};

}  // namespace pdc
