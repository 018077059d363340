// The links and the transport of an elastic job in memory. Its processes are threads, which can be
// killed, stopped and cut off.
#pragma once

#include <deque>
#include <random>

#include "core/elastic/links.h"
#include "ranks.h"

class FaultyNetwork {
 public:
  static constexpr std::chrono::milliseconds kSilence{80};

  FaultyNetwork(int places, uint64_t seed) : random_(seed), cuts_(places * places) {}

  std::unique_ptr<pdc::Links> links_of(pdc::ProcessId id) {
    change([&] { processes_[id] = {}; });
    return std::make_unique<Ends>(*this, id);
  }

  // `members` has the process behind each of the transport's.
  pdc::TransportFactory transport_among(std::vector<pdc::ProcessId> members) {
    return [this, members](const pdc::TransportSetup& setup) {
      return std::make_unique<Port>(*this, data_.factory()(setup), members, members[setup.member]);
    };
  }

  // Any number of its last messages are lost.
  void kill(pdc::ProcessId id) {
    change([&] {
      processes_[id].is_dead = true;
      for (auto& [own, process] : processes_) {
        if (const auto end = process.ends.find(id); end != process.ends.end()) {
          end->second.inbox.resize(random_() % (end->second.inbox.size() + 1));
        }
      }
    });
  }
  void set_stopped(pdc::ProcessId id, bool is) {
    change([&] { processes_[id].is_stopped = is; });
  }
  void set_cut(int one, int other, bool is) {
    change([&] { cut(one, other) = is; });
  }
  bool is_stopped(pdc::ProcessId id) {
    std::lock_guard lock(mutex_);
    return processes_[id].is_stopped;
  }
  // Waits while it is stopped.
  bool lives(pdc::ProcessId id) {
    std::unique_lock lock(mutex_);
    const Process& own = processes_[id];
    changed_.wait(lock, [&] { return own.is_dead || !own.is_stopped; });
    return !own.is_dead;
  }

 private:
  using Event = pdc::Links::Event;

  struct End {
    uint64_t connection = 0;  // 0 once it has ended
    pdc::Clock::time_point heard = pdc::Clock::now();
    std::deque<pdc::Message> inbox = {};
  };
  struct Process {
    bool is_dead = false, is_stopped = false, has_work = true;
    std::map<pdc::ProcessId, End> ends;  // to those that it has not lost
    std::vector<Event> events;
  };

  struct Ends : pdc::Links {
    Ends(FaultyNetwork& network, pdc::ProcessId id) : network(network), id(id) {}
    ~Ends() override {
      network.change([&] { network.processes_[id].is_dead = true; });
    }

    void wait() override {
      std::unique_lock lock(network.mutex_);
      bool& has_work = network.processes_[id].has_work;
      has_mail.wait_for(lock, kSilence / 8, [&] { return std::exchange(has_work, false); });
    }
    void wake() override {
      std::lock_guard lock(network.mutex_);
      network.wake(id);
    }
    std::vector<Event> serve() override { return network.serve(id); }
    void send(pdc::ProcessId peer, const pdc::Message& message) override {
      std::lock_guard lock(network.mutex_);
      if (network.processes_[id].is_dead || !network.are_connected(id, peer)) return;
      network.processes_[peer].ends[id].inbox.push_back(message);
      network.wake(peer);
    }
    bool has_unsent() const override { return false; }
    bool is_connected(pdc::ProcessId peer) const override {
      std::lock_guard lock(network.mutex_);
      return network.connection(id, peer) != 0;
    }
    bool is_gone(pdc::ProcessId peer) const override {
      std::lock_guard lock(network.mutex_);
      return network.processes_[peer].is_dead && !network.is_cut(id, peer);
    }
    std::vector<std::string> own_addresses() const override { return {"127.0.0.1"}; }
    std::string refusal() const override { return {}; }
    std::string difference() const override { return {}; }

    FaultyNetwork& network;
    const pdc::ProcessId id;
    std::condition_variable& has_mail = network.mail_[pdc::place_of(id)];
  };

  struct Port : pdc::Transport {
    struct Held : Transfer {
      Held(Port& port, int peer, std::unique_ptr<Transfer> inner)
          : port(port), peer(port.members[peer]), inner(std::move(inner)) {}
      void wait() override {
        FaultyNetwork& network = port.network;
        inner->wait();
        std::unique_lock lock(network.mutex_);
        network.changed_.wait(lock,
                              [&] { return port.is_aborted || network.flows(port.id, peer); });
        if (port.is_aborted) throw std::runtime_error("aborted");
      }

      Port& port;
      const pdc::ProcessId peer;
      const std::unique_ptr<Transfer> inner;
    };

    Port(FaultyNetwork& network, std::unique_ptr<Transport> inner,
         std::vector<pdc::ProcessId> members, pdc::ProcessId id)
        : network(network), inner(std::move(inner)), members(std::move(members)), id(id) {}
    std::unique_ptr<Transfer> send(int to, uint64_t tag, const void* data, size_t bytes) override {
      return std::make_unique<Held>(*this, to, inner->send(to, tag, data, bytes));
    }
    std::unique_ptr<Transfer> receive(int from, uint64_t tag, void* data, size_t bytes) override {
      return std::make_unique<Held>(*this, from, inner->receive(from, tag, data, bytes));
    }
    void abort() override {
      inner->abort();
      std::lock_guard lock(network.mutex_);
      is_aborted = true;
      network.changed_.notify_all();
    }

    FaultyNetwork& network;
    const std::unique_ptr<Transport> inner;
    const std::vector<pdc::ProcessId> members;
    const pdc::ProcessId id;
    bool is_aborted = false;
  };

  template <typename Edit>
  void change(Edit edit) {
    std::lock_guard lock(mutex_);
    edit();
    for (const auto& each : processes_) wake(each.first);
    changed_.notify_all();
  }
  void wake(pdc::ProcessId id) {
    processes_[id].has_work = true;
    mail_[pdc::place_of(id)].notify_all();
  }

  char& cut(int one, int other) {
    const int high = std::max(one, other);
    return cuts_[high * (high + 1) / 2 + std::min(one, other)];
  }
  bool is_cut(pdc::ProcessId one, pdc::ProcessId other) {
    return cut(pdc::place_of(one), pdc::place_of(other));
  }
  bool runs(pdc::ProcessId id) { return !processes_[id].is_dead && !processes_[id].is_stopped; }
  bool flows(pdc::ProcessId one, pdc::ProcessId other) {
    return runs(one) && runs(other) && !is_cut(one, other);
  }
  uint64_t connection(pdc::ProcessId own, pdc::ProcessId peer) {
    const auto end = processes_[own].ends.find(peer);
    return end == processes_[own].ends.end() ? 0 : end->second.connection;
  }
  bool are_connected(pdc::ProcessId one, pdc::ProcessId other) {
    return connection(one, other) != 0 && connection(one, other) == connection(other, one);
  }
  bool has_room_for(pdc::ProcessId own, pdc::ProcessId peer) {
    const auto& ends = processes_[own].ends;
    return std::none_of(ends.begin(), ends.end(), [&](const auto& end) {
      const bool is_over = end.first == peer && end.second.connection == 0;
      return pdc::place_of(end.first) == pdc::place_of(peer) && !is_over;
    });
  }

  // Returns what makes it forget the peer, if anything does.
  std::optional<Event::Kind> read(pdc::ProcessId id, pdc::ProcessId peer, End& end) {
    Process &own = processes_[id], &other = processes_[peer];
    if (own.is_dead) return Event::Kind::kLost;
    if (!is_cut(id, peer) && (other.is_dead || !other.is_stopped)) {
      for (auto& each : std::exchange(end.inbox, {})) {
        own.events.push_back({Event::Kind::kMessage, peer, std::move(each)});
      }
      if (other.is_dead) return other.ends.count(id) ? Event::Kind::kBuried : Event::Kind::kLost;
      if (are_connected(id, peer)) {
        end.heard = pdc::Clock::now();
      } else if (std::exchange(end.connection, 0) != 0) {
        own.events.push_back({Event::Kind::kEnded, peer});
      }
    }
    return pdc::Clock::now() - end.heard > kSilence ? std::optional(Event::Kind::kLost)
                                                    : std::nullopt;
  }

  std::vector<Event> serve(pdc::ProcessId id) {
    std::lock_guard lock(mutex_);
    Process& own = processes_[id];
    if (own.is_stopped && !own.is_dead) return {};
    auto ends = own.ends;
    for (auto& [peer, end] : ends) {
      const auto fate = read(id, peer, own.is_dead ? end : own.ends[peer]);
      if (fate) own.events.push_back({*fate, peer});
      if (fate && !own.is_dead) own.ends.erase(peer);
    }
    for (auto& [peer, other] : processes_) {
      if (peer == id || !flows(id, peer) || !has_room_for(id, peer) || !has_room_for(peer, id))
        continue;
      own.ends[peer] = other.ends[id] = {++connections_};
      own.events.push_back({Event::Kind::kLinked, peer});
      other.events.push_back({Event::Kind::kLinked, id});
      wake(peer);
    }
    return std::exchange(own.events, {});
  }

  MemoryNetwork data_;
  std::mutex mutex_;
  std::condition_variable changed_, mail_[pdc::kMostPlaces];
  std::mt19937_64 random_;
  std::map<pdc::ProcessId, Process> processes_;
  std::vector<char> cuts_;
  uint64_t connections_ = 0;
};
