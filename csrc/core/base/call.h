#pragma once

#include <cstdint>
#include <string>

#include "core/base/dtype.h"

namespace pdc {

// One collective, as all ranks must agree on it. Ranks exchange these bytes before any data counts.
struct Call {
  enum class Kind : int16_t {
    // Of a transpiled program.
    kInit,
    kDriftCheck,
    kParameterAverage,
    kSynchronize,
    kSaveCheckpoint,
    kLoadCheckpoint,
    kJoin,
    kTranspile,
    kWeights,
    kBatchNorm,
    kElastic,
    // Of anyone.
    kAllReduce,
    kBroadcast,
    kAllGather,
    // Of a ProcessGroup.
    kOpen,
    kNewGroup,
    kBarrier,
    kReduce,
    kGather,
    kScatter,
    kReduceScatter,
    kAllToAll,
    kUnevenAllToAll,
    kMessage,
    kCompressedAllReduce,
  };

  Kind kind = Kind::kInit;
  DType dtype = DType::kByte;
  int32_t root = -1;    // -1 if no rank is special
  int32_t bucket = -1;  // -1 if the data is no bucket
  Op op = Op::kMean;
  uint64_t step = 0;  // 0 outside a step
  uint64_t count = 0;

  // Where data is replaced in place: whose data all ranks get, or -1 for the reduction of all.
  int source() const { return kind == Kind::kReduce ? -1 : root; }
  // What a sum over `members` is multiplied by.
  double share_of(double members) const { return op == Op::kMean ? 1 / members : 1; }

  bool operator==(const Call& other) const;
  // The same on every host.
  uint64_t hash() const;
  // Whether bytes from elsewhere make a Call.
  bool is_valid() const;
  const char* name() const;
  // For example "all_reduce of bucket 3, step 41".
  std::string label() const;
  // The label, and the size and type of the data.
  std::string describe() const;
};

// What a rank shows its peers when a collective begins.
struct Announcement {
  Call call;
  uint64_t tally = 0;  // what it knows of the step's samples
};

// Throws an error that shows both calls, unless they are equal.
void require_same_call(int rank, const Call& call, int peer, const Call& peer_call,
                       const char* noun = "rank");

}  // namespace pdc
