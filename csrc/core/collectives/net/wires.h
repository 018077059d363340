#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/collectives/net/pattern.h"
#include "core/control/channel.h"
#include "core/transport/transport.h"

namespace pdc {

using Transfers = std::vector<std::unique_ptr<Transport::Transfer>>;

// One member's connections: to its near peers from the start, and to the far ones once a collective
// needs them.
class Wires {
 public:
  // All members make it together. It uses that topic and the next.
  Wires(std::shared_ptr<Channel> channel, std::vector<int> ranks, TransportFactory connect,
        Channel::Topic topic);

  Channel& channel() const { return *channel_; }
  const Pattern& pattern() const { return pattern_; }
  int rank_of(int member) const { return ranks_[member]; }

  bool reaches_all() const { return far_peers_.empty() || far_; }
  // All members call it together.
  void reach_all();

  std::unique_ptr<Transport::Transfer> send(int to, uint64_t tag, const void* data, size_t bytes) {
    return way_to(to).send(to, tag, data, bytes);
  }
  std::unique_ptr<Transport::Transfer> receive(int from, uint64_t tag, void* data, size_t bytes) {
    return way_to(from).receive(from, tag, data, bytes);
  }
  // For near peers.
  Transport& near() const { return *near_; }
  void await(Transfers& transfers);
  // From any thread.
  void abort();

 private:
  Transport& way_to(int member) const { return pattern_.is_near(member) ? *near_ : *far_; }
  std::unique_ptr<Transport> connect(const std::vector<int>& peers, Channel::Topic topic);

  const std::shared_ptr<Channel> channel_;
  const std::vector<int> ranks_;
  const Pattern pattern_;
  const TransportFactory connect_;
  const Channel::Topic topic_;
  const std::string address_;
  std::vector<int> far_peers_;
  std::mutex mutex_;  // for making `far_`
  std::unique_ptr<Transport> near_, far_;
};

}  // namespace pdc
