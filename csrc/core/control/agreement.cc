#include "core/control/agreement.h"

#include <sstream>

#include "core/base/error.h"

namespace pdc {

void require_agreement(Channel& channel, const Terms& terms) {
  const Job& job = channel.job();
  channel.post_to_all(Channel::kFingerprint, terms.fingerprint);
  const std::string first = channel.take(0, Channel::kFingerprint);
  int odd = 0;
  for (int peer = 1; peer < job.size(); ++peer) {
    if (channel.take(peer, Channel::kFingerprint) != first && odd == 0) odd = peer;
  }
  if (odd == 0) return;

  if (job.rank == 0 || job.rank == odd) {
    std::string lines;
    for (const std::string& entry : terms.entries) lines += entry + "\n";
    channel.post_to_all(Channel::kPlan, lines);
  }
  std::istringstream left(channel.take(0, Channel::kPlan));
  std::istringstream right(channel.take(odd, Channel::kPlan));
  const auto next = [](std::istream& lines) {
    std::string line;
    return std::getline(lines, line) ? "`" + line + "`" : "nothing";
  };
  std::string ours, theirs;
  while (ours == theirs && (left || right)) {
    ours = next(left);
    theirs = next(right);
  }
  channel.fail(text("the ranks' plans differ: where rank 0 has ", ours, ", rank ", odd, " has ",
                    theirs,
                    ". Build the same model, with the same options and profile, on every rank."));
}

}  // namespace pdc
