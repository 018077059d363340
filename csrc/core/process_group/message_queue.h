#pragma once

#include <future>
#include <list>

#include "core/collectives/communicator.h"

namespace pdc {

// The messages from one rank to another. They do not queue behind collectives, or other queues.
//
// A queue is a communicator of two ranks, made on first use, in which the sender broadcasts. The
// receiver listens only while it expects something, and keeps what arrives with another tag.
class MessageQueue {
 public:
  // The channel's rank 0 sends.
  MessageQueue(std::shared_ptr<Channel> channel, Communicator::Options options);
  ~MessageQueue();

  Channel& channel() const { return *channel_; }

  // Sends or receives. The memory is in use until the result is ready.
  std::shared_future<void> post(int64_t tag, DType dtype, Span data);

 private:
  struct Envelope {
    int64_t tag;
    int64_t dtype;
    uint64_t bytes;
  };
  struct Posted {
    Envelope envelope;
    char* data;
    std::promise<void> ended;
  };
  struct Early {
    Envelope envelope;
    std::vector<char> data;
  };

  void work();
  void send_next(Communicator& pair);
  void receive_next(Communicator& pair);
  void require_fit(const Envelope& sent, const Envelope& expected);
  void hand_over_early_messages();
  void end(std::list<Posted>::iterator posted);

  const std::shared_ptr<Channel> channel_;
  const Communicator::Options options_;

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::list<Posted> posted_;  // only the worker takes from these two
  std::list<Early> early_;
  bool stopping_ = false;
  std::thread worker_;
};

}  // namespace pdc
