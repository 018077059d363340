#include "core/base/call.h"

#include <cstring>

#include "core/base/error.h"
#include "core/base/hash.h"

namespace pdc {

bool Call::operator==(const Call& other) const {
  static_assert(std::has_unique_object_representations_v<Call>);
  return std::memcmp(this, &other, sizeof other) == 0;
}

uint64_t Call::hash() const {
  const int64_t small[] = {static_cast<int64_t>(kind), static_cast<int64_t>(dtype), root, bucket,
                           static_cast<int64_t>(op)};
  uint64_t hash = 0;
  for (int64_t value : small) hash = mix(hash, value);
  return mix(mix(hash, step), count);
}

bool Call::is_valid() const {
  return kind >= Kind::kInit && kind <= Kind::kCompressedAllReduce && dtype >= DType::kByte &&
         dtype <= DType::kBool && op >= Op::kMean && op <= Op::kMax;
}

const char* Call::name() const {
  static constexpr const char* kNames[] = {"the startup program",
                                           "the drift check",
                                           "the average of the parameters",
                                           "synchronize()",
                                           "save_checkpoint()",
                                           "load_checkpoint()",
                                           "join()",
                                           "transpile()",
                                           "the exchange of weights",
                                           "sync_batch_norm",
                                           "elastic()",
                                           "all_reduce",
                                           "broadcast",
                                           "all_gather",
                                           "Communicator()",
                                           "new_group",
                                           "barrier",
                                           "reduce",
                                           "gather",
                                           "scatter",
                                           "reduce_scatter",
                                           "all_to_all",
                                           "all_to_all with counts",
                                           "send or recv",
                                           "compressed_all_reduce"};
  return kNames[static_cast<int>(kind)];
}

std::string Call::label() const {
  std::string label = name();
  if (kind == Kind::kBroadcast || kind == Kind::kScatter) label += text(" from rank ", root);
  if (kind == Kind::kReduce || kind == Kind::kGather) label += text(" to rank ", root);
  if (bucket >= 0) label += text(kind == Kind::kBatchNorm ? " of layer " : " of bucket ", bucket);
  if (step > 0) label += text(", step ", step);
  return label;
}

std::string Call::describe() const {
  if (kind == Kind::kJoin || (dtype == DType::kByte && count == 0)) return label();
  const bool reduces =
      kind == Kind::kAllReduce || kind == Kind::kReduce || kind == Kind::kReduceScatter;
  const bool is_split = bucket < 0 && (kind == Kind::kReduceScatter || kind == Kind::kAllToAll);
  return text(label(), " (", kind == Kind::kUnevenAllToAll ? "" : text(count, " x "),
              name_of(dtype), is_split ? " a rank" : "",
              reduces && step == 0 ? text(", ", name_of(op)) : "", ")");
}

void require_same_call(int rank, const Call& call, int peer, const Call& peer_call,
                       const char* noun) {
  if (call == peer_call) return;
  const bool has_join = call.kind == Call::Kind::kJoin || peer_call.kind == Call::Kind::kJoin;
  throw CommunicationError(
      text(noun, " ", rank, " is in ", call.describe(), ", but ", noun, " ", peer, " is in ",
           peer_call.describe(), ". Every ", noun, " must make the same calls in the same order.",
           has_join ? " All must enter join(), and one that has run out of data serves only steps."
                    : ""));
}

}  // namespace pdc
