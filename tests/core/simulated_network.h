// Hosts as threads with the real collectives, on a network that has a clock of its own. Computing
// takes no time on it. A message waits for its receive, and has each end's link to itself in turn.
#pragma once

#include <condition_variable>
#include <cstring>
#include <future>
#include <map>

#include "core/base/error.h"
#include "core/collectives/hierarchy.h"

class SimulatedNetwork {
 public:
  SimulatedNetwork(int hosts, double latency, double bytes_a_second)
      : latency_(latency), rate_(bytes_a_second), hosts_(hosts) {}

  // Runs body(ranks) on every host. Returns the seconds until the last has ended.
  template <typename Body>
  double run(Body body) {
    pdc::Job job;
    std::vector<int> host_of;
    for (size_t host = 0; host < hosts_.size(); ++host) {
      job.endpoints.push_back(pdc::text("127.0.0.1:", host));
      host_of.push_back(host);
    }
    const auto connect = [this](const pdc::TransportSetup& setup) {
      return std::make_unique<Port>(*this, setup.member);
    };
    running_ = hosts_.size();
    std::vector<std::future<void>> threads;
    for (; job.rank < job.size(); ++job.rank) {
      threads.push_back(std::async(std::launch::async, [&, job] {
        const std::shared_ptr<void> at_end(nullptr, [this](void*) {
          std::lock_guard lock(mutex_);
          pause();
        });
        const auto control = std::make_shared<pdc::Control>(
            job, [](const auto&...) { return std::make_unique<NoPeers>(); });
        pdc::Hierarchy ranks(std::make_shared<pdc::Channel>(control, pdc::Channel::Patience()),
                             host_of, connect, {});
        body(ranks);
      }));
    }
    for (auto& thread : threads) thread.get();
    return now_;
  }

 private:
  struct NoPeers : pdc::Peers {
    void send(int, const pdc::Message&) override {}
    void announce(const pdc::Message&) override {}
    std::vector<std::string> own_addresses() const override { return {}; }
    void flush() override {}
  };

  struct Half;
  struct Host {
    double sends_from = 0, receives_from = 0;  // when each direction of its link is free
    const Half* awaited = nullptr;
    std::condition_variable woken;
  };
  struct Half : pdc::Transport::Transfer {
    Half(SimulatedNetwork& network, int host, void* data, size_t bytes)
        : network(network), host(host), data(data), bytes(bytes) {}
    void wait() override {
      std::unique_lock lock(network.mutex_);
      if (is_done) return;
      Host& own = network.hosts_[host];
      own.awaited = this;
      network.pause();
      own.woken.wait(lock, [this] { return is_done; });
    }

    SimulatedNetwork& network;
    int host;
    void* data;
    size_t bytes;
    bool is_done = false;
    uint64_t number = 0;  // in the order of posting
  };
  struct Port : pdc::Transport {
    Port(SimulatedNetwork& network, int host) : network(network), host(host) {}
    std::unique_ptr<Transfer> send(int to, uint64_t tag, const void* data, size_t bytes) override {
      return network.post({host, to, tag},
                          std::make_unique<Half>(network, host, const_cast<void*>(data), bytes));
    }
    std::unique_ptr<Transfer> receive(int from, uint64_t tag, void* data, size_t bytes) override {
      return network.post({from, host, tag}, std::make_unique<Half>(network, host, data, bytes));
    }
    void abort() override {}

    SimulatedNetwork& network;
    int host;
  };
  using Key = std::tuple<int, int, uint64_t>;  // from, to, tag

  std::unique_ptr<Half> post(const Key& key, std::unique_ptr<Half> own) {
    std::lock_guard lock(mutex_);
    own->number = ++posted_;
    const auto [entry, is_first] = unmatched_.emplace(key, own.get());
    if (is_first) return own;
    Half *from = unmatched_.extract(entry).mapped(), *to = own.get();
    if (own->host == std::get<0>(key)) std::swap(from, to);
    std::memmove(to->data, from->data, from->bytes);
    matched_[from->number] = {from, to};
    return own;
  }

  // Once no host runs, time passes until one does.
  void pause() {
    if (--running_ > 0) return;
    // Of those that can leave at one moment, a host's go in its own order.
    for (const auto& entry : std::exchange(matched_, {})) {
      const auto [from, to] = entry.second;
      double& free = hosts_[from->host].sends_from;
      const double start = std::max(now_, free), length = from->bytes / rate_;
      ends_.emplace(free = start + length, from);
      heads_.emplace(start + latency_, std::pair(to, length));
    }
    while (running_ == 0 && !(ends_.empty() && heads_.empty())) {
      if (!heads_.empty() && (ends_.empty() || heads_.begin()->first <= ends_.begin()->first)) {
        const auto head = heads_.extract(heads_.begin());
        const auto [half, length] = head.mapped();
        double& free = hosts_[half->host].receives_from;
        ends_.emplace(free = std::max(free, head.key()) + length, half);
        continue;
      }
      now_ = ends_.begin()->first;
      while (!ends_.empty() && ends_.begin()->first == now_) {
        Half* const half = ends_.extract(ends_.begin()).mapped();
        half->is_done = true;
        if (Host& host = hosts_[half->host]; host.awaited == half) {
          host.awaited = nullptr;
          ++running_;
          host.woken.notify_one();
        }
      }
    }
  }

  const double latency_, rate_;
  std::vector<Host> hosts_;
  std::mutex mutex_;
  int running_ = 0;
  double now_ = 0;
  uint64_t posted_ = 0;
  std::map<Key, Half*> unmatched_;
  std::map<uint64_t, std::pair<Half*, Half*>> matched_;  // by the number of the send
  // By time: when the first byte of a message arrives, and when a half is done.
  std::multimap<double, std::pair<Half*, double>> heads_;
  std::multimap<double, Half*> ends_;
};
