#pragma once

#include <map>

#include "core/group/lane.h"

namespace pdc {

// What users know as a Communicator: a job, or some of its ranks, with collectives and messages.
class Group {
 public:
  // Returns when all ranks have arrived.
  Group(const std::shared_ptr<Channel>& channel, Communicator::Options options);

  int rank() const { return channel_->job().rank; }
  int size() const { return channel_->job().size(); }
  Communicator& collectives() { return collectives_; }
  Lane& lane(int from, int to);

  // All ranks call this with the same list, which also gives the new ranks their order.
  // Null for a rank that is not listed.
  std::unique_ptr<Group> subgroup(const std::vector<int>& ranks);
  // Ends all present and future waits with an error, here and on the peers.
  void abandon();

 private:
  Communicator::Options options_for(const std::vector<int>& ranks, Call::Kind opening) const;

  const std::shared_ptr<Channel> channel_;
  const Communicator::Options options_;
  Communicator collectives_;
  std::mutex mutex_;
  uint64_t subgroups_ = 0;
  std::map<std::pair<int, int>, Lane> lanes_;
};

}  // namespace pdc
