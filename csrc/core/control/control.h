#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/control/mesh.h"

namespace pdc {

// What this process knows of the other ranks: who has died, who has left, and how far each has
// come. One Control serves all communicators of a process, each on a channel of its own. Channels
// of the whole job are numbered as they are opened, so all ranks must open those in the same order.
class Control {
 public:
  // Why a collective can never finish.
  struct Trouble {
    enum class Kind { kDied, kGaveUp, kExited } kind;
    int rank;
    std::string reason;  // for kGaveUp
  };

  explicit Control(Job job);

  const Job& job() const { return job_; }

  uint64_t open_channel();
  // Among some ranks, which have agreed on a number that is no count.
  void open_channel(uint64_t channel, const std::vector<int>& members);
  void close_channel(uint64_t channel);
  // Tells the peers that this process is exiting of its own accord.
  void leave();

  // Collectives are numbered from 1 on each channel.
  void mark_started(uint64_t channel, uint64_t collective);
  void mark_finished(uint64_t channel, uint64_t collective);
  void give_up(uint64_t channel, const std::string& reason);
  std::optional<Trouble> trouble(uint64_t channel, uint64_t collective);
  // The ranks that have not started the collective, or do not say so within a second.
  std::vector<int> missing(uint64_t channel, uint64_t collective);
  bool has_connected(int peer) const { return mesh_.has_connected(peer); }

  // Small values for setting up a channel. take() waits for one tick at most.
  void post(int peer, uint64_t channel, uint64_t topic, const std::string& value);
  std::optional<std::string> take(int peer, uint64_t channel, uint64_t topic);

 private:
  struct Channel {
    bool open = false;
    std::set<int> members;  // none for the whole job
    uint64_t started = 0;
    uint64_t finished = 0;
    std::map<int, uint64_t> peers_started;  // answers to the last probe
    std::map<int, uint64_t> peers_closed;   // with the collectives that each had finished
    std::map<std::pair<int, uint64_t>, std::string> mail;
    std::optional<Trouble> given_up;

    bool has(int rank) const { return members.empty() || members.count(rank) > 0; }
  };

  void handle(int peer, const std::optional<Message>& message);
  void close_locked(uint64_t channel);
  void send_to_members(const Message& message);

  const Job job_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<uint64_t, Channel> channels_;
  uint64_t channels_opened_ = 0;
  std::set<int> exited_;
  std::optional<int> first_dead_;
  Mesh mesh_;  // last: its thread calls handle()
};

}  // namespace pdc
