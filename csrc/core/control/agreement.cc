#include "core/control/agreement.h"

#include <sstream>

#include "core/base/error.h"

namespace pdc {
namespace {

constexpr const char* kAskForPlan = "send your plan";

std::string lines_of(const Terms& terms) {
  std::string lines;
  for (const std::string& entry : terms.entries) lines += entry + "\n";
  return lines;
}

[[noreturn]] void fail_with_difference(Channel& channel, const Terms& terms, int odd) {
  channel.post(odd, Channel::kVerdict, kAskForPlan);
  std::istringstream left(lines_of(terms)), right(channel.take(odd, Channel::kPlan));
  const auto next = [](std::istream& lines) {
    std::string line;
    return std::getline(lines, line) ? "`" + line + "`" : "nothing";
  };
  std::string ours, theirs;
  while (ours == theirs && (left || right)) {
    ours = next(left);
    theirs = next(right);
  }
  channel.fail(
      text("the ranks' plans differ: where rank 0 has ", ours, ", rank ", odd, " has ", theirs,
           ". Build the same model, with the same options, backend and profile, on every rank."));
}

}  // namespace

uint64_t require_agreement(Channel& channel, const Terms& terms, uint64_t proposal) {
  const Job& job = channel.job();
  if (job.rank > 0) {
    channel.post(0, Channel::kFingerprint, terms.fingerprint);
    // The rank that is asked for its plan then waits for the failure, like all others.
    for (;;) {
      const std::string verdict = channel.take(0, Channel::kVerdict);
      if (verdict != kAskForPlan) return std::stoull(verdict);
      channel.post(0, Channel::kPlan, lines_of(terms));
    }
  }
  int odd = 0;
  for (int peer = 1; peer < job.size(); ++peer) {
    if (channel.take(peer, Channel::kFingerprint) != terms.fingerprint && odd == 0) odd = peer;
  }
  if (odd > 0) fail_with_difference(channel, terms, odd);
  for (int peer = 1; peer < job.size(); ++peer)
    channel.post(peer, Channel::kVerdict, text(proposal));
  return proposal;
}

}  // namespace pdc
