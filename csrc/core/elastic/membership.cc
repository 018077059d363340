#include "core/elastic/membership.h"

#include <algorithm>
#include <utility>

#include "core/base/error.h"

namespace pdc {

using Phase = Status::Phase;

Membership::Membership(ProcessId own, int places, int min_ranks, int root)
    : own_(own), places_(places), min_ranks_(min_ranks) {
  status_.root = root;
}

void Membership::link(ProcessId peer) {
  unlink(peer);
  peers_.insert(peers_.begin() + index_of(peer), {peer});
  status_.links.set(place_of(peer));
  advance();
}

void Membership::hear(ProcessId peer, Status status) {
  if (!is_linked(peer)) return;
  History& own = status_.history;
  if (!own.is_foreign_to(status.history)) {
    own.merge(status.history);
  } else if (status.history.latest->start < own.latest->start) {
    is_superseded_ |= has_trained_;
    if (!has_trained_) own = status.history;
  }
  status.history.keep_ballots();
  peers_[index_of(peer)].status = std::make_shared<Status>(std::move(status));
  for (const ProcessId id : own.dead) unlink(id);
  advance();
}

void Membership::lose(ProcessId peer) {
  unlink(peer);
  advance();
}

size_t Membership::index_of(ProcessId id) const {
  const auto is_before = [](const Peer& each, int place) { return place_of(each.id) < place; };
  return std::lower_bound(peers_.begin(), peers_.end(), place_of(id), is_before) - peers_.begin();
}

bool Membership::is_linked(ProcessId id) const {
  const size_t at = index_of(id);
  return at < peers_.size() && peers_[at].id == id;
}

void Membership::unlink(ProcessId peer) {
  if (!is_linked(peer)) return;
  peers_.erase(peers_.begin() + index_of(peer));
  status_.links.reset(place_of(peer));
  cut(peer);
}

void Membership::bury(ProcessId peer) {
  if (status_of(peer) && status_.history.mentions(peer)) status_.history.dead.insert(peer);
  lose(peer);
}

void Membership::cut(ProcessId peer) {
  if (status_.phase == Phase::kReady || !view_.find(peer)) return;
  is_in_view() ? void(cut_off_.insert(peer)) : turn_ready();
}

bool Membership::set_time(uint64_t now, bool may_start_short) {
  const bool is_first = std::exchange(now_, now) == 0;
  if (std::exchange(may_start_short_, may_start_short) == may_start_short && !is_first)
    return false;
  advance();
  return true;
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
  has_left_ = true;
  ++status_.attempt;
  if (status_.history.mentions(own_)) status_.history.dead.insert(own_);
}

Membership::News Membership::take_news() {
  const ProcessId first = status_.leader = leader();
  const bool leads =
      first == own_ || (status_.phase != Phase::kReady && view_.ballot.leader == own_);
  const bool is_telling = status_.phase == Phase::kTelling;
  status_.listens = leads || is_telling;
  News news{status_.bytes(), {}, std::exchange(deaths_, {})};
  const bool has_changed = std::exchange(sent_, news.status) != news.status;
  const uint64_t start = status_.history.latest ? status_.history.latest->start : 0;
  for (Peer& peer : peers_) {
    const ProcessId id = peer.id;
    if (!(peer.is_behind |= has_changed)) continue;
    const bool concerns_all = leads || has_left_ || status_.history.is_finished;
    const bool is_hub = id == first || (peer.status && peer.status->listens);
    const bool is_misled = peer.thinks_we_listen || peer.start != start;
    if (!concerns_all && !is_hub && !is_misled && !(is_telling && !view_.find(id))) continue;
    news.audience.push_back(id);
    peer.is_behind = false;
    peer.thinks_we_listen = status_.listens;
    peer.start = start;
  }
  return news;
}

void Membership::turn_ready() {
  status_.phase = Phase::kReady;
  ++status_.attempt;
  cut_off_.clear();
}

void Membership::advance() {
  deaths_.insert(status_.history.dead.begin(), status_.history.dead.end());
  for (;;) {
    const auto before = std::pair(status_.phase, status_.attempt);
    if (is_in_view() || is_superseded_) return;
    if (status_.phase != Phase::kReady) {
      follow_attempt();
    } else if (!status_.history.is_finished) {
      if (leader() == own_) propose();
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
    if (each.id != own_ && !is_linked(each.id)) return turn_ready();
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
  for (const Peer& peer : peers_) {
    const auto [id, status] = std::pair(peer.id, peer.status.get());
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

bool Membership::is_foreign(const Status* status) const {
  return status && status_.history.is_foreign_to(status->history);
}

ProcessId Membership::leader() const {
  const std::optional<View>& latest = status_.history.latest;
  for (size_t at = 0; latest && at < latest->members.size(); ++at) {
    const ProcessId id = latest->members[at].id;
    if (id == own_ || (is_linked(id) && !is_foreign(status_of(id)))) return id;
  }
  for (const Peer& peer : peers_) {
    if (place_of(peer.id) > place_of(own_)) break;
    if (!is_foreign(peer.status.get())) return peer.id;
  }
  return own_;
}

std::vector<ProcessId> Membership::peers() const {
  std::vector<ProcessId> all;
  for (const Peer& peer : peers_) all.push_back(peer.id);
  return all;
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
  for (const Peer& peer : peers_) {
    const auto [id, status] = std::pair(peer.id, peer.status.get());
    if (is_foreign(status)) continue;
    if (status && status->phase == Phase::kReady && !has_to_answer(id, *status)) {
      ready[{!holds_state(id, *status), place_of(id)}] = {id, &*status};
    } else if (history.mentions(id)) {
      return std::nullopt;
    }
  }
  Statuses chosen{{place_of(own_), {own_, &status_}}};
  for (const auto& [order, next] : ready) {
    const auto reaches = [&next = next](const auto& entry) {
      return entry.second.second->links[place_of(next.first)] && next.second->links[entry.first];
    };
    if (std::all_of(chosen.begin(), chosen.end(), reaches)) chosen[order.second] = next;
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

bool Membership::has_rival(const Statuses& chosen) const {
  std::set<ProcessId> leaders;
  bool is_model_kept = false;
  for (const auto& [place, process] : chosen) {
    if (process.first == own_) continue;
    leaders.insert(process.second->leader);
    is_model_kept |= holds_state(process.first, *process.second);
  }
  return is_model_kept && status_.history.later.empty() && leaders.size() == 1 &&
         leaders.count(own_) == 0;
}

void Membership::propose() {
  const std::optional<Statuses> chosen = candidates();
  if (!chosen || !obstacle(*chosen).empty() || has_rival(*chosen)) return;
  History& history = status_.history;
  View view{{now_, own_}, history.latest ? history.latest->start : now_, {}};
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
  const Status* const status = status_of(member.id);
  return cut_off_.count(member.id) > 0 || !is_linked(member.id) ||
         (status && status->attempt > member.attempt);
}

const Status* Membership::status_of(ProcessId id) const {
  return id == own_ ? &status_ : is_linked(id) ? peers_[index_of(id)].status.get() : nullptr;
}

bool Membership::has_applicant() const {
  if (view_.ballot.leader != own_) return false;
  return std::any_of(peers_.begin(), peers_.end(), [this](const auto& peer) {
    const Status* const its = peer.status.get();
    const auto reaches = [&](const View::Member& each) {
      const Status* const members = status_of(each.id);
      return members && members->links[place_of(peer.id)] && its->links[place_of(each.id)];
    };
    return !view_.find(peer.id) && its && its->phase == Phase::kReady && !is_foreign(its) &&
           std::all_of(view_.members.begin(), view_.members.end(), reaches);
  });
}

std::vector<ProcessId> Membership::possible_holders() const {
  std::vector<ProcessId> holders;
  for (const View::Member& each : status_.history.latest->members) {
    const Status* const known = status_of(each.id);
    const bool has_none = known && known->attempt > each.attempt && !holds_state(each.id, *known);
    if (!has_none && status_.history.dead.count(each.id) == 0) holders.push_back(each.id);
  }
  return holders;
}

std::string Membership::explain_wait() const {
  const ProcessId first = leader();
  for (const Peer& peer : peers_) {
    const Status* const status = first == own_ || first == peer.id ? peer.status.get() : nullptr;
    if (status && status->phase == Phase::kInstalled && !is_foreign(status)) {
      return text("rank ", place_of(peer.id), " answers, but is busy");
    }
  }
  if (first != own_) return {};
  const std::optional<Statuses> chosen = status_.phase == Phase::kReady ? candidates() : Statuses{};
  const std::string why = chosen && !chosen->empty() ? obstacle(*chosen) : "";
  return why.empty() ? "the ranks that are present cannot all reach each other" : why;
}

std::string Membership::memory() const {
  std::string all = status_.bytes();
  const auto add = [&](auto... numbers) { ((all += std::to_string(numbers) + ' '), ...); };
  add(own_, may_start_short_, has_trained_, is_superseded_);
  for (const Peer& peer : peers_) {
    add(peer.id, cut_off_.count(peer.id), peer.is_behind, peer.thinks_we_listen, peer.start);
    all += peer.status ? peer.status->bytes() : "|";
  }
  return all;
}

}  // namespace pdc
