#include "core/control/call.h"

#include <tuple>

#include "core/base/error.h"

namespace pdc {

bool Call::operator==(const Call& other) const {
  return std::tie(kind, dtype, root, bucket, step, count) ==
         std::tie(other.kind, other.dtype, other.root, other.bucket, other.step, other.count);
}

uint64_t Call::hash() const {
  const int64_t small[] = {static_cast<int64_t>(kind), static_cast<int64_t>(dtype), root, bucket};
  uint64_t hash = 0;
  const auto mix = [&](uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  };
  for (int64_t value : small) mix(value);
  mix(step);
  mix(count);
  return hash;
}

std::string Call::label() const {
  constexpr const char* kNames[] = {"the startup program", "all_reduce",       "broadcast",
                                    "the drift check",     "all_reduce (sum)", "all_gather",
                                    "LocalSGD's meeting",  "synchronize()"};
  std::string label = kNames[static_cast<int>(kind)];
  if (kind == Kind::kBroadcast) label += text(" from rank ", root);
  if (bucket >= 0) label += text(" of bucket ", bucket);
  if (step > 0) label += text(", step ", step);
  return label;
}

std::string Call::describe() const {
  return text(label(), " (", count, " x ", name_of(dtype), ")");
}

void require_same_call(int rank, const Call& call, int peer, const Call& peer_call,
                       const char* noun) {
  if (call == peer_call) return;
  throw CommunicationError(text(noun, " ", rank, " is in ", call.describe(), ", but ", noun, " ",
                                peer, " is in ", peer_call.describe(), ". Every ", noun,
                                " must make the same calls in the same order."));
}

}  // namespace pdc
