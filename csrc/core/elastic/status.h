// What the processes of an elastic job tell each other. A status is always sent whole.
#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

namespace pdc {

// Names one process for all time. One that is started again has the same place and another id.
using ProcessId = uint64_t;

constexpr int kMostPlaces = 256;

inline ProcessId process_id(uint64_t serial, int place) { return serial * kMostPlaces + place; }
inline int place_of(ProcessId id) { return id % kMostPlaces; }

// Orders the views of a job.
struct Ballot {
  uint64_t round = 0;  // no less than the time of the proposal
  ProcessId leader = 0;

  auto key() const { return std::tie(round, leader); }
  bool operator<(const Ballot& other) const { return key() < other.key(); }
  bool operator==(const Ballot& other) const { return key() == other.key(); }
  bool operator!=(const Ballot& other) const { return key() != other.key(); }
};

// A membership, proposed or committed.
struct View {
  struct Member {
    ProcessId id;
    uint64_t attempt;  // of that process, as its leader knew it
    bool has_state;    // if not, it is a newcomer
  };

  Ballot ballot;
  uint64_t start = 0;           // when the job's first view was proposed
  std::vector<Member> members;  // by place

  const Member* find(ProcessId id) const;
};

struct History {
  std::optional<View> latest;  // that is known to have been committed
  bool is_finished = false;    // its members have made the last step
  std::vector<View> later;     // proposals that may have been, by ballot
  std::set<ProcessId> dead;    // of those views' members

  bool mentions(ProcessId id) const;
  // Whether it has that proposal, or a view that has overtaken it.
  bool knows(const Ballot& ballot) const;
  // Whether both have committed views, from different starts of the job.
  bool is_foreign_to(const History& other) const;
  void merge(const History& other);
  void commit(const View& view);
  // Leaves only what tells which views it has.
  void keep_ballots();
};

struct Status {
  enum class Phase : uint64_t {
    kReady,      // in no view, and waiting for a proposal
    kTelling,    // it has accepted one, of which some outsiders have yet to hear
    kAccepted,   // and waits for the other members
    kInstalled,  // it may train
    kFinished,
  };

  Phase phase = Phase::kReady;
  uint64_t attempt = 0;  // counts the times that it has become ready
  Ballot accepted;       // the last
  Ballot state_of;       // the last view in which it has had the model
  int root = -1;         // the place whose values the script wants the job to start with
  ProcessId leader = 0;  // as it thinks
  bool listens = false;  // it wants to hear of every change
  std::bitset<kMostPlaces> links;
  History history;

  std::string bytes() const;
  // None if they are no status.
  static std::optional<Status> in(const std::string& bytes);
};

}  // namespace pdc
