#pragma once

#include <cstdint>
#include <string>

#include "core/base/dtype.h"

namespace pdc {

// One collective, as all ranks must agree on it. Ranks exchange these bytes before any data counts.
struct Call {
  enum class Kind : int32_t {
    kInit,
    kAllReduce,
    kBroadcast,
    kDriftCheck,
    kSum,
    kAllGather,
    kMeeting,
    kSynchronize,
  };

  Kind kind = Kind::kInit;
  DType dtype = DType::kByte;
  int32_t root = -1;    // whose data all ranks get; -1 for the mean of all, or with kSum the sum
  int32_t bucket = -1;  // -1 if the data is no bucket
  uint64_t step = 0;    // 0 outside a step
  uint64_t count = 0;

  // What a sum over `members` is multiplied by.
  double share_of(double members) const { return kind == Kind::kSum ? 1 : 1 / members; }

  bool operator==(const Call& other) const;
  // The same on every host.
  uint64_t hash() const;
  // For example "all_reduce of bucket 3, step 41".
  std::string label() const;
  // The label, and the size and type of the data.
  std::string describe() const;
};

// Throws an error that shows both calls, unless they are equal.
void require_same_call(int rank, const Call& call, int peer, const Call& peer_call,
                       const char* noun = "rank");

}  // namespace pdc
