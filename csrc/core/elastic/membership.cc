#include "core/elastic/membership.h"

#include <algorithm>

#include "core/base/error.h"

namespace pdc {

using Phase = Status::Phase;

Membership::Membership(ProcessId own, int places, int min_ranks, int root)
    : own_(own), places_(places), min_ranks_(min_ranks) {
  status_.root = root;
}

void Membership::link(ProcessId peer) {
  cut(peer);
  peers_[peer].reset();
  sent_.clear();
  advance();
}

void Membership::hear(ProcessId peer, Status status) {
  const auto found = peers_.find(peer);
  if (found == peers_.end()) return;
  History& own = status_.history;
  if (!own.is_foreign_to(status.history)) {
    own.merge(status.history);
  } else if (status.history.latest->start < own.latest->start) {
    is_superseded_ |= has_trained_;
    if (!has_trained_) own = status.history;
  }
  found->second = std::move(status);
  for (const ProcessId id : own.dead) {
    if (peers_.erase(id) > 0) cut(id);
  }
  advance();
}

void Membership::lose(ProcessId peer) {
  if (peers_.erase(peer) > 0) cut(peer);
  advance();
}

void Membership::bury(ProcessId peer) {
  const auto found = peers_.find(peer);
  if (found != peers_.end() && found->second && status_.history.mentions(peer)) {
    status_.history.dead.insert(peer);
  }
  lose(peer);
}

void Membership::cut(ProcessId peer) {
  if (status_.phase == Phase::kReady || !view_.find(peer)) return;
  is_in_view() ? void(cut_off_.insert(peer)) : turn_ready();
}

void Membership::set_time(uint64_t now, bool may_start_short) {
  now_ = now;
  may_start_short_ = may_start_short;
  advance();
}

void Membership::get_ready() {
  if (status_.phase == Phase::kInstalled) turn_ready();
  advance();
}

void Membership::note_state() { status_.state_of = view_.ballot; }

void Membership::finish() {
  status_.phase = Phase::kFinished;
  status_.history.is_finished |= status_.history.latest->ballot == view_.ballot;
}

void Membership::leave() {
  ++status_.attempt;
  if (status_.history.mentions(own_)) status_.history.dead.insert(own_);
}

std::optional<std::string> Membership::take_news() {
  std::string bytes = status_.bytes();
  if (bytes == sent_) return std::nullopt;
  return sent_ = std::move(bytes);
}

void Membership::turn_ready() {
  status_.phase = Phase::kReady;
  ++status_.attempt;
  cut_off_.clear();
}

void Membership::advance() {
  status_.links.clear();
  for (const auto& peer : peers_) status_.links.insert(status_.links.end(), peer.first);
  for (;;) {
    const auto before = std::pair(status_.phase, status_.attempt);
    if (is_in_view() || is_superseded_) return;
    if (status_.phase != Phase::kReady) {
      follow_attempt();
    } else if (!status_.history.is_finished) {
      if (is_leader()) propose();
      answer_proposal();
    }
    if (before == std::pair(status_.phase, status_.attempt)) return;
  }
}

void Membership::answer_proposal() {
  const std::vector<View>& later = status_.history.later;
  const auto found = std::find_if(later.rbegin(), later.rend(), [this](const View& view) {
    const View::Member* const own = view.find(own_);
    return own && own->attempt == status_.attempt;
  });
  if (found == later.rend()) return;
  for (const View::Member& each : found->members) {
    if (each.id != own_ && peers_.count(each.id) == 0) return turn_ready();
  }
  view_ = *found;
  status_.accepted = view_.ballot;
  status_.phase = Phase::kTelling;
}

void Membership::follow_attempt() {
  History& history = status_.history;
  const bool is_committed = history.latest && history.latest->ballot == view_.ballot;
  const auto is_it = [this](const View& each) { return each.ballot == view_.ballot; };
  if (!is_committed && std::none_of(history.later.begin(), history.later.end(), is_it)) {
    return turn_ready();
  }
  bool all_know = true, all_accept = true;
  for (const auto& [id, status] : peers_) {
    const View::Member* const member = view_.find(id);
    if (!member) {
      const bool is_apart =
          status && status->history.latest && status->history.latest->start != view_.start;
      all_know &= is_apart || (status && status->history.knows(view_.ballot));
    } else if (!status || status->attempt < member->attempt ||
               (status->attempt == member->attempt && status->phase == Phase::kReady)) {
      all_accept = false;
    } else if (status->attempt == member->attempt && status->accepted == view_.ballot) {
      all_accept &= status->phase != Phase::kTelling;
    } else if (!is_committed) {
      return turn_ready();
    }
  }
  if (status_.phase == Phase::kTelling) {
    if (all_know) status_.phase = Phase::kAccepted;
  } else if (all_accept || is_committed) {
    if (!is_committed) history.commit(view_);
    status_.phase = Phase::kInstalled;
    has_trained_ = true;
    if (view_.find(own_)->has_state) note_state();
  }
}

bool Membership::is_foreign(const std::optional<Status>& status) const {
  return status && status_.history.is_foreign_to(status->history);
}

bool Membership::is_leader() const {
  const std::optional<View>& latest = status_.history.latest;
  const auto order = [&](ProcessId id) {
    return std::pair(!latest || !latest->find(id), place_of(id));
  };
  return std::none_of(peers_.begin(), peers_.end(), [&](const auto& peer) {
    return order(peer.first) < order(own_) && !is_foreign(peer.second);
  });
}

bool Membership::holds_state(ProcessId id, const Status& status) const {
  const std::optional<View>& latest = status_.history.latest;
  const View::Member* const member = latest ? latest->find(id) : nullptr;
  return member && (member->has_state || status.state_of == latest->ballot);
}

std::optional<Membership::Statuses> Membership::candidates() const {
  const History& history = status_.history;
  const auto has_to_answer = [&](ProcessId id, const Status& status) {
    return std::any_of(history.later.begin(), history.later.end(), [&](const View& view) {
      const View::Member* const member = view.find(id);
      return member && member->attempt >= status.attempt;
    });
  };
  if (has_to_answer(own_, status_)) return std::nullopt;
  // If a link is cut, those with the model stay.
  std::map<std::pair<bool, int>, std::pair<ProcessId, const Status*>> ready;
  for (const auto& [id, status] : peers_) {
    if (is_foreign(status)) continue;
    if (status && status->phase == Phase::kReady && !has_to_answer(id, *status)) {
      ready[{!holds_state(id, *status), place_of(id)}] = {id, &*status};
    } else if (history.mentions(id)) {
      return std::nullopt;
    }
  }
  Statuses chosen{{place_of(own_), {own_, &status_}}};
  for (const auto& [order, next] : ready) {
    const auto is_linked = [&next = next](const auto& entry) {
      const auto& [id, status] = entry.second;
      return status->links.count(next.first) > 0 && next.second->links.count(id) > 0;
    };
    if (std::all_of(chosen.begin(), chosen.end(), is_linked)) chosen[order.second] = next;
  }
  return chosen;
}

int Membership::root_of(const Statuses& chosen) {
  for (const auto& entry : chosen) {
    if (entry.second.second->root >= 0) return entry.second.second->root;
  }
  return chosen.begin()->first;
}

std::string Membership::obstacle(const Statuses& chosen) const {
  const History& history = status_.history;
  const int count = chosen.size();
  const std::string present = text(count, " of ", places_, " ranks ", count == 1 ? "is" : "are");
  if (count < min_ranks_) return text(present, " present, and min_ranks is ", min_ranks_);
  if (!history.latest && count < places_) {
    if (!may_start_short_ || 2 * count <= places_) {
      return text(present, " present, and a job starts with all, or after a while with most");
    }
    if (chosen.count(root_of(chosen)) == 0) {
      return text("rank ", root_of(chosen),
                  " is absent, whose values broadcast_parameters() names");
    }
  }
  const auto holds = [this](const auto& entry) {
    return holds_state(entry.second.first, *entry.second.second);
  };
  if (history.latest && std::none_of(chosen.begin(), chosen.end(), holds)) {
    return "no rank that has the model is present";
  }
  if (count == places_) return {};  // there is no room for another group
  const auto has_majority = [&](const View& view) {
    int lead = 0;
    for (const View::Member& each : view.members) {
      const auto found = chosen.find(place_of(each.id));
      const bool is_chosen = found != chosen.end() && found->second.first == each.id;
      lead += is_chosen ? 1 : history.dead.count(each.id) > 0 ? 0 : -1;
    }
    return lead > 0;
  };
  if ((!history.latest || has_majority(*history.latest)) &&
      std::all_of(history.later.begin(), history.later.end(), has_majority)) {
    return {};
  }
  return text(present, " present, but no majority of the members that may be alive, so the others ",
              "might be going on");
}

void Membership::propose() {
  const std::optional<Statuses> chosen = candidates();
  if (!chosen || !obstacle(*chosen).empty()) return;
  History& history = status_.history;
  View view{{0, own_}, history.latest ? history.latest->start : now_, {}};
  const auto pass = [&](const Ballot& ballot) {
    view.ballot.round = std::max(view.ballot.round, ballot.round + 1);
  };
  if (history.latest) pass(history.latest->ballot);
  for (const View& each : history.later) {
    pass(each.ballot);
    view.start = std::min(view.start, each.start);
  }
  const int root = history.latest ? -1 : root_of(*chosen);
  for (const auto& [place, process] : *chosen) {
    const auto& [id, status] = process;
    pass(status->accepted);
    view.members.push_back({id, status->attempt, place == root || holds_state(id, *status)});
  }
  history.later.push_back(std::move(view));
}

bool Membership::has_quit(const View::Member& member) const {
  if (member.id == own_) return false;
  const auto found = peers_.find(member.id);
  return cut_off_.count(member.id) > 0 || found == peers_.end() ||
         (found->second && found->second->attempt > member.attempt);
}

const Status* Membership::status_of(ProcessId id) const {
  const auto peer = peers_.find(id);
  return id == own_ ? &status_ : peer != peers_.end() && peer->second ? &*peer->second : nullptr;
}

bool Membership::has_applicant() const {
  return std::any_of(peers_.begin(), peers_.end(), [this](const auto& peer) {
    const std::optional<Status>& its = peer.second;
    const auto is_linked = [&](const View::Member& each) {
      const Status* const members = status_of(each.id);
      return members && members->links.count(peer.first) > 0 && its->links.count(each.id) > 0;
    };
    return !view_.find(peer.first) && its && its->phase == Phase::kReady && !is_foreign(its) &&
           std::all_of(view_.members.begin(), view_.members.end(), is_linked);
  });
}

std::vector<ProcessId> Membership::possible_holders() const {
  std::vector<ProcessId> holders;
  for (const View::Member& each : status_.history.latest->members) {
    const Status* const known = status_of(each.id);
    const bool has_none = known && known->phase == Phase::kReady && !holds_state(each.id, *known);
    if (!has_none && status_.history.dead.count(each.id) == 0) holders.push_back(each.id);
  }
  return holders;
}

std::string Membership::explain_wait() const {
  for (const auto& [id, status] : peers_) {
    if (status && status->phase == Phase::kInstalled && !is_foreign(status)) {
      return text("rank ", place_of(id), " answers, but is busy");
    }
  }
  const std::optional<Statuses> chosen = status_.phase == Phase::kReady ? candidates() : Statuses{};
  const std::string why = chosen && !chosen->empty() ? obstacle(*chosen) : "";
  return why.empty() ? "the ranks that are present cannot all reach each other" : why;
}

std::string Membership::memory() const {
  std::string all = text(own_, ' ', may_start_short_, has_trained_, is_superseded_, sent_.empty());
  all += status_.bytes();
  for (const auto& [id, status] : peers_) {
    all += text('|', id, ' ', cut_off_.count(id)) + (status ? status->bytes() : "");
  }
  return all;
}

}  // namespace pdc
