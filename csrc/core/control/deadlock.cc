#include "core/control/deadlock.h"

#include "core/base/error.h"

namespace pdc {
namespace {

// Whether the rank cannot start `awaited` until a wait of its own has ended.
bool holds_up(const std::optional<Progress>& rank, const Wait& awaited) {
  return rank && rank->started < awaited.collective && rank->blocked.collective > 0 &&
         rank->blocked.channel != awaited.channel;
}

// Each link is checked after the one before it, and no rank moves until the next one does. So a
// chain that comes back here, where nothing has moved meanwhile, holds as a whole.
std::vector<std::pair<int, Wait>> cycle_from(Control& control, const Wait& own) {
  std::vector<std::pair<int, Wait>> cycle{{control.job().rank, own}};
  for (std::set<int> seen;;) {
    const Wait last = cycle.back().second;
    if (last.holder < 0 || last.holder >= control.job().size()) return {};
    if (!seen.insert(last.holder).second) return {};
    const std::optional<Progress> holder = control.ask(last.holder, last.channel);
    if (!holds_up(holder, last)) return {};
    if (last.holder == control.job().rank) return cycle;
    cycle.emplace_back(last.holder, holder->blocked);
  }
}

}  // namespace

std::optional<std::string> break_deadlock(Control& control, Wait own) {
  // The hubs are connected to all, and so are the members of a smaller group to each other.
  for (const auto& [rank, progress] : control.survey(own.channel, Control::Asking::kConnected)) {
    if (own.holder < 0 && holds_up(progress, own)) own.holder = rank;
  }
  control.set_blocked(own);
  const auto cycle = cycle_from(control, own);
  if (cycle.empty()) return std::nullopt;

  std::string reason = "the ranks wait for each other:";
  bool has_step = false;
  for (const auto& [rank, wait] : cycle) {
    has_step |= wait.call.step > 0;
    reason += text(rank == control.job().rank ? " rank " : ", and rank ", rank, " for rank ",
                   wait.holder, " in ", wait.call.describe());
  }
  reason +=
      ". These belong to different programs or communicators. Every rank must make the same calls "
      "in the same order.";
  if (has_step) reason += kJoinAdvice;
  for (size_t i = 1; i < cycle.size(); ++i) {
    control.release(cycle[i].first, cycle[i].second.channel, reason);
  }
  return reason;
}

}  // namespace pdc
