#pragma once

#include <map>

#include "core/process_group/message_queue.h"

namespace pdc {

// What users know as a Communicator: a job, or some of its ranks, with collectives and messages.
class ProcessGroup {
 public:
  // Returns when all ranks have arrived.
  ProcessGroup(const std::shared_ptr<Channel>& channel, Communicator::Options options);

  int rank() const { return channel_->job().rank; }
  int size() const { return channel_->job().size(); }
  Communicator& collectives() { return collectives_; }
  MessageQueue& messages(int from, int to);

  // All ranks call this with the same list, which also gives the new ranks their order.
  // Null for a rank that is not listed.
  std::unique_ptr<ProcessGroup> subgroup(const std::vector<int>& ranks);
  // Ends all present and future waits with an error, here and on the peers.
  void abandon();

 private:
  Communicator::Options options_for(const std::vector<int>& ranks, Call::Kind opening) const;

  const std::shared_ptr<Channel> channel_;
  const Communicator::Options options_;
  Communicator collectives_;
  std::mutex mutex_;
  uint64_t subgroups_ = 0;
  std::map<std::pair<int, int>, MessageQueue> queues_;
};

// Of the whole job. Returns when all ranks have arrived. `opening` is kOpen for a user's
// Communicator, and kInit for that of a startup program.
std::shared_ptr<ProcessGroup> open_group(const Job& job, const std::vector<int>& host_of,
                                         const std::string& transport, Seconds timeout,
                                         Call::Kind opening);

}  // namespace pdc
