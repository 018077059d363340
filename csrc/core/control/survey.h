// How far each rank has come, and what that says of a collective that cannot finish.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/base/call.h"

namespace pdc {

// For a message about a rank that waits in a step in vain.
inline constexpr const char* kJoinAdvice =
    " If ranks have different numbers of batches, take the plan from transpile() or plan_of(), and "
    "wrap the loop in `with join(plan):`.";

// A collective for which all callers of a rank wait.
struct Wait {
  uint64_t channel = 0, collective = 0;  // 0 if there is none
  Call call = {};
  int64_t holder = -1;  // a rank that has not started it, and is itself blocked
};

// One rank's account of one channel. Ranks exchange these bytes.
struct Progress {
  uint64_t started = 0, finished = 0;  // collectives
  Call last;                           // that it has started
  uint64_t waits_elsewhere = 0;        // whether `other` is under way on another channel
  Call other;
  uint64_t has_left = 0;
  Wait blocked;  // on any channel
};

// By rank in the job. A rank that was asked and did not answer has none.
using Survey = std::map<int, std::optional<Progress>>;

// Those that have not started the collective, or do not say so. One that is still in an earlier
// collective probably waits too, and so counts only if there is no other.
std::vector<int> missing_from(const Survey& survey, uint64_t collective);
// Says where each rank is, beside this one in `call`. Empty if no other rank was asked.
std::string compare_ranks(const Survey& survey, uint64_t collective, const Call& call);

}  // namespace pdc
