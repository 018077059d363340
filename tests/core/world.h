// Processes with the real Membership, on a network in memory, and an observer that sees them all.
#pragma once

#include <algorithm>
#include <deque>
#include <memory>

#include "check.h"
#include "core/base/error.h"
#include "core/elastic/membership.h"

// A value, so that a search can go on from each copy.
class World {
 public:
  struct Move {
    enum Kind {
      // What happens by itself, sooner or later.
      kHear,
      kBury,
      kLose,
      kRegroup,
      kGetState,
      kTrain,
      kLink,
      // Faults, and what ends them.
      kKill,
      kLeave,
      kCut,
      kRestart,
      kMend
    } kind;
    int place, peer = 0;
  };

  // All have trained in a first view, unless `is_new`.
  World(int places, int min_ranks, bool is_new = false)
      : min_ranks_(min_ranks), nodes_(places), wires_(places * places) {
    for (int place = 0; place < places; ++place) make({Move::kRestart, place});
    for (auto all = moves(); !is_new && !all.empty(); all = moves()) make(all[0]);
    CHECK(is_new || trainers().size() == nodes_.size());
  }

  int places() const { return nodes_.size(); }

  std::vector<Move> moves() const {
    std::vector<Move> all;
    for (int place = 0; place < places(); ++place) {
      if (!is_alive(place)) continue;
      for (int peer = 0; peer < places(); ++peer) {
        const Wire& in = wire(peer, place);
        if (!in.queue.empty()) all.push_back({Move::kHear, place, peer});
        if (in.sender && !in.is_up) all.push_back({Move::kLose, place, peer});
        if (in.sender && in.vouches) all.push_back({Move::kBury, place, peer});
        if (peer > place && is_alive(peer) && !in.is_up && !in.is_cut) {
          all.push_back({Move::kLink, place, peer});
        }
      }
      const pdc::Membership& own = member(place);
      if (!own.is_in_view()) continue;
      const auto& members = own.view().members;
      const bool is_over = std::any_of(members.begin(), members.end(),
                                       [&](const auto& each) { return own.has_quit(each); });
      const bool is_whole = all_members(place, [](int) { return true; });
      // A wish for a change travels with an update.
      const auto can_update = [&] {
        return all_members(place, [&](int one) {
          return all_members(place,
                             [&](int other) { return one == other || wire(one, other).is_up; });
        });
      };
      if (is_over || (has_trained(place) && own.has_applicant() && can_update())) {
        all.push_back({Move::kRegroup, place});
      }
      if (is_whole && !has_state(place)) all.push_back({Move::kGetState, place});
      if (members[0].id == own.own() && !has_trained(place) &&
          all_members(place, [this](int each) { return has_state(each); })) {
        all.push_back({Move::kTrain, place});
      }
    }
    return all;
  }

  // Delivers from a link that holds more messages than that.
  std::optional<Move> overdue(size_t backlog) const {
    for (int at = 0; at < places() * places(); ++at) {
      if (wires_[at].queue.size() > backlog) return Move{Move::kHear, at % places(), at / places()};
    }
    return std::nullopt;
  }

  std::vector<Move> faults() const {
    std::vector<Move> all;
    for (int place = 0; place < places(); ++place) {
      all.push_back({is_alive(place) ? Move::kKill : Move::kRestart, place});
      if (is_alive(place) && has_trained(place)) all.push_back({Move::kLeave, place});
      for (int peer = place + 1; peer < places(); ++peer) {
        all.push_back({wire(place, peer).is_cut ? Move::kMend : Move::kCut, place, peer});
      }
    }
    return all;
  }

  void make(const Move& move) {
    const auto [kind, place, peer] = move;
    Wire &in = wire(peer, place), &out = wire(place, peer);
    switch (kind) {
      case Move::kHear:
        edit(place).hear(in.sender, *in.queue.front());
        in.queue.erase(in.queue.begin());
        break;
      case Move::kBury:
      case Move::kLose:
        kind == Move::kBury ? edit(place).bury(in.sender) : edit(place).lose(in.sender);
        in = {in.is_cut};
        break;
      case Move::kRegroup:
        edit(place).get_ready();
        break;
      case Move::kGetState:
        note_first_model(member(place).view());
        nodes_[place].model = model_of_view(place);
        edit(place).note_state();
        break;
      case Move::kTrain:
        train(place);
        break;
      case Move::kLink:
        connect(place, peer);
        connect(peer, place);
        send(peer);
        break;
      case Move::kLeave:
        edit(place).leave();
        send(place);
        [[fallthrough]];
      case Move::kKill:
        return kill(place);
      case Move::kCut:
      case Move::kMend:
        for (Wire* each : {&in, &out}) {
          each->is_cut = kind == Move::kCut;
          each->is_up = false;
          each->queue.clear();
        }
        return;
      case Move::kRestart: {
        const pdc::ProcessId id = pdc::process_id(++serial_, place);
        nodes_[place] = {std::make_shared<pdc::Membership>(id, places(), min_ranks_)};
        edit(place).set_time(serial_, false);
      }
    }
    member(place).is_superseded() ? kill(place) : send(place);
  }

  // The places of the one view in which all can train now.
  std::vector<int> trainers() const {
    std::vector<int> found;
    for (int place = 0; place < places(); ++place) {
      if (!is_alive(place) || !has_trained(place)) continue;
      if (all_members(place, [](int) { return true; })) found.push_back(place);
    }
    return found;
  }

  // Once nothing more happens by itself.
  void check_nobody_waits_in_vain() const {
    std::vector<int> alive;
    bool is_kept = false, is_any_cut = false;
    for (int place = 0; place < places(); ++place) {
      if (!is_alive(place)) continue;
      alive.push_back(place);
      const pdc::Membership& own = member(place);
      CHECK(own.status().phase == pdc::Status::Phase::kReady || has_trained(place));
      const auto& latest = own.status().history.latest;
      is_kept |= !latest || own.status().state_of == latest->ballot;
      for (int peer : alive) is_any_cut |= wire(place, peer).is_cut;
    }
    const bool goes_on = !trainers().empty();
    if (!is_any_cut && (goes_on || (is_kept && alive.size() == nodes_.size()))) {
      CHECK(trainers() == alive);
    }
    CHECK(!goes_on || static_cast<int>(trainers().size()) >= min_ranks_);
  }

  uint64_t hash() const {
    std::string all;
    const auto add = [&](uint64_t word) {
      all.append(reinterpret_cast<char*>(&word), sizeof word);
    };
    for (const Node& node : nodes_) {
      if (node.hash == 0 && node.member)
        node.hash = std::hash<std::string>()(node.member->memory());
      for (uint64_t word : {node.hash, node.model, node.trained_in.round}) add(word);
    }
    for (const Wire& each : wires_) {
      add(each.sender * 8 + each.is_cut * 4 + each.is_up * 2 + each.vouches);
      for (const auto& message : each.queue) add(message->hash);
    }
    return std::hash<std::string>()(all);
  }

 private:
  struct Sent : pdc::Status {
    uint64_t hash;
  };
  struct Node {
    std::shared_ptr<pdc::Membership> member;  // shared between copies, until one is edited
    uint64_t model = 0;                       // counts the views that have trained it
    pdc::Ballot trained_in = {};
    mutable uint64_t hash = 0;
  };
  // One direction of a connection.
  struct Wire {
    bool is_cut = false;
    bool is_up = false;
    bool vouches = false;       // the sender has died without having lost the receiver
    pdc::ProcessId sender = 0;  // with whom the receiver is linked
    std::vector<std::shared_ptr<const Sent>> queue = {};
  };

  Wire& wire(int from, int to) { return wires_[from * places() + to]; }
  const Wire& wire(int from, int to) const { return wires_[from * places() + to]; }
  bool is_alive(int place) const { return nodes_[place].member != nullptr; }
  const pdc::Membership& member(int place) const { return *nodes_[place].member; }
  pdc::Membership& edit(int place) {
    Node& node = nodes_[place];
    if (node.member.use_count() > 1) node.member = std::make_shared<pdc::Membership>(*node.member);
    node.hash = 0;
    return *node.member;
  }
  bool has_state(int place) const {
    return member(place).status().state_of == member(place).view().ballot;
  }
  bool has_trained(int place) const {
    return member(place).is_in_view() && nodes_[place].trained_in == member(place).view().ballot;
  }

  // Whether all members of that process's view have installed it, and pass the test.
  template <typename Test>
  bool all_members(int place, Test test) const {
    const pdc::View& view = member(place).view();
    return std::all_of(view.members.begin(), view.members.end(), [&](const auto& each) {
      const int at = pdc::place_of(each.id);
      return is_alive(at) && member(at).own() == each.id && member(at).is_in_view() &&
             member(at).view().ballot == view.ballot && test(at);
    });
  }

  uint64_t model_of_view(int place) const {
    std::set<uint64_t> models;
    for (const auto& each : member(place).view().members) {
      if (each.has_state) models.insert(nodes_[pdc::place_of(each.id)].model);
    }
    CHECK(models.size() == 1);
    return *models.begin();
  }

  // A process's own initial values count as a model only until the job has trained.
  void note_first_model(const pdc::View& view) {
    const uint64_t first = view.start << 16;
    if (newest_.emplace(view.start, first).first->second != first) return;
    for (const auto& each : view.members) {
      if (each.has_state) nodes_[pdc::place_of(each.id)].model = first;
    }
  }

  // No second group has gone on. One that was left behind has the model only if all others are
  // dead.
  void train(int place) {
    const pdc::View& view = member(place).view();
    note_first_model(view);
    const uint64_t model = model_of_view(place);
    uint64_t& newest = newest_[view.start];
    const auto has_newest = [&](const Node& each) { return each.member && each.model == newest; };
    if (model != newest) {
      CHECK(model != 0 && view.members.size() == nodes_.size());
      CHECK(std::none_of(nodes_.begin(), nodes_.end(), has_newest));
    }
    ++newest;
    for (const auto& each : view.members) {
      Node& node = nodes_[pdc::place_of(each.id)];
      CHECK(node.model == model);
      node.model = newest;
      node.trained_in = view.ballot;
    }
  }

  void connect(int from, int to) {
    Wire& line = wire(from, to);
    const pdc::ProcessId id = member(from).own();
    if (line.sender && line.sender != id) {
      line.vouches ? edit(to).bury(line.sender) : edit(to).lose(line.sender);
    }
    line = {false, true, false, id};
    edit(to).link(id);
  }

  void send(int place) {
    const auto [status, audience, deaths] = edit(place).take_news();
    if (audience.empty()) return;
    const auto sent =
        std::make_shared<Sent>(Sent{*pdc::Status::in(status), std::hash<std::string>()(status)});
    for (const pdc::ProcessId peer : audience) {
      Wire& out = wire(place, pdc::place_of(peer));
      if (out.is_up) out.queue.push_back(sent);
    }
  }

  // Any number of its last messages may be lost.
  void kill(int place) {
    const pdc::ProcessId id = member(place).own();
    for (int peer = 0; peer < places(); ++peer) {
      Wire &in = wire(peer, place), &out = wire(place, peer);
      out.is_up = false;
      out.vouches |= out.sender == id && is_alive(peer) && in.sender == member(peer).own();
      in = {in.is_cut};
    }
    nodes_[place] = {};
  }

  int min_ranks_;
  std::vector<Node> nodes_;
  std::vector<Wire> wires_;
  uint64_t serial_ = 0;
  std::map<uint64_t, uint64_t> newest_;  // model, by the start of the job
};
