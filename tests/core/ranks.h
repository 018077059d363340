// Ranks as threads, with the real control channel and shared memory, and a network in memory.
#pragma once

#include <condition_variable>
#include <cstring>
#include <future>
#include <map>
#include <tuple>

#include "check.h"
#include "core/base/error.h"
#include "core/collectives/communicator.h"

inline int first_port = 0;
// What a host sends before a collective's data: its call, and its weight.
constexpr size_t kOpeningBytes = sizeof(pdc::Announcement) + sizeof(double);
inline const pdc::Key kTestKey{"the key of these tests", "the tests"};

// As strict as Gloo: nothing is buffered, so a send ends only when its receive has been posted.
class MemoryNetwork {
 public:
  pdc::TransportFactory factory() {
    return [this](const pdc::TransportSetup& setup) {
      std::vector<int> ports(setup.size);
      ports[setup.member] = ++ports_;
      for (const int peer : setup.peers) setup.share(peer, std::to_string(ports[setup.member]));
      for (const int peer : setup.peers) ports[peer] = std::stoi(setup.fetch(peer));
      connections += setup.peers.size();
      return std::make_unique<Port>(*this, ports, setup.member);
    };
  }

  size_t bytes_sent = 0, messages = 0;
  std::atomic<size_t> connections{0};  // counted at both ends

 private:
  using Key = std::tuple<int, int, uint64_t>;  // from, to, tag

  struct Half : pdc::Transport::Transfer {
    Half(MemoryNetwork& network, const bool& aborted, Key key, void* data, size_t bytes, bool sends)
        : network(network), aborted(aborted), key(key), data(data), bytes(bytes) {
      if (std::get<0>(key) * std::get<1>(key) == 0) std::abort();  // it is no peer
      std::lock_guard lock(network.mutex_);
      const auto [entry, is_first] = network.waiting_.emplace(key, this);
      if (is_first) return;
      Half& other = *entry->second;
      const Half &from = sends ? *this : other, &to = sends ? other : *this;
      if (from.bytes > to.bytes) std::abort();
      std::memcpy(to.data, from.data, from.bytes);
      network.bytes_sent += from.bytes;
      ++network.messages;
      done = other.done = true;
      network.waiting_.erase(entry);
      network.changed_.notify_all();
    }
    ~Half() override {
      std::lock_guard lock(network.mutex_);
      if (!done) network.waiting_.erase(key);
    }
    void wait() override {
      std::unique_lock lock(network.mutex_);
      network.changed_.wait(lock, [this] { return done || aborted; });
      if (!done) throw std::runtime_error("aborted");
    }

    MemoryNetwork& network;
    const bool& aborted;
    Key key;
    void* data;
    size_t bytes;
    bool done = false;
  };

  struct Port : pdc::Transport {
    Port(MemoryNetwork& network, std::vector<int> ports, int member)
        : network(network), ports(ports), me(ports[member]) {}
    std::unique_ptr<Transfer> send(int to, uint64_t tag, const void* data, size_t bytes) override {
      return std::make_unique<Half>(network, aborted, Key{me, ports[to], tag},
                                    const_cast<void*>(data), bytes, true);
    }
    std::unique_ptr<Transfer> receive(int from, uint64_t tag, void* data, size_t bytes) override {
      return std::make_unique<Half>(network, aborted, Key{ports[from], me, tag}, data, bytes,
                                    false);
    }
    void abort() override {
      std::lock_guard lock(network.mutex_);
      aborted = true;
      network.changed_.notify_all();
    }

    MemoryNetwork& network;
    std::vector<int> ports;  // by member
    int me;
    bool aborted = false;
  };

  std::atomic<int> ports_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Key, Half*> waiting_;
};

class Ranks {
 public:
  explicit Ranks(const std::vector<int>& host_of) {
    options.host_of = host_of;
    options.connect = network.factory();
    options.patience.timeout = pdc::Seconds(60);
    // Tiny, so that a few values already take many rounds and slices.
    options.sizes = {256, 384, 4096, 128, 512, 64, 4000};
    pdc::Job job{0, {}, "", kTestKey};
    for (size_t rank = 0; rank < host_of.size(); ++rank) {
      job.endpoints.push_back("127.0.0.1:" + std::to_string(first_port + rank));
    }
    for (; job.rank < job.size(); ++job.rank)
      controls.push_back(std::make_shared<pdc::Control>(job));
  }
  ~Ranks() {
    for (const auto& control : controls) {
      if (control) control->leave();
    }
  }

  // Runs body(rank, communicator) on every rank. Returns the text of each one's CommunicationError.
  template <typename Member = pdc::Communicator, typename Body>
  std::vector<std::string> run(Body body) {
    std::vector<std::future<std::string>> threads;
    for (size_t rank = 0; rank < controls.size(); ++rank) {
      threads.push_back(std::async(std::launch::async, [&, rank]() -> std::string {
        try {
          Member communicator(std::make_shared<pdc::Channel>(controls[rank], options.patience),
                              options);
          body(static_cast<int>(rank), communicator);
          return "";
        } catch (const pdc::CommunicationError& error) {
          return error.what();
        }
      }));
    }
    std::vector<std::string> errors;
    for (auto& thread : threads) errors.push_back(thread.get());
    return errors;
  }

  template <typename Member = pdc::Communicator, typename Body>
  void succeed(Body body) {
    for (const std::string& error : run<Member>(body)) {
      if (!error.empty()) throw std::logic_error(error);
    }
  }

  MemoryNetwork network;
  pdc::Communicator::Options options;
  std::vector<std::shared_ptr<pdc::Control>> controls;
};

inline pdc::Call mean_of(pdc::DType dtype) { return {pdc::Call::Kind::kAllReduce, dtype}; }

inline bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}
