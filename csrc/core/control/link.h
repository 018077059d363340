#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/base/fd.h"

namespace pdc {

struct Message {
  enum class Type : uint32_t {
    kHello = 0x31434450,  // "PDC1": the protocol and its version. number: rank; body: the job
    kMail,                // number: topic
    kProbe,               // asks how far the receiver has come on the channel
    kProgress,            // answers a probe. number: collectives started
    kClosed,              // the sender left the channel. number: collectives finished
    kFailed,              // the sender gave up on the channel. body: why
    kGoodbye,             // the sender is exiting of its own accord
  };

  Type type;
  uint64_t channel = 0;
  uint64_t number = 0;
  std::string body = {};
};

// Messages over one non-blocking stream socket.
class Link {
 public:
  // The largest body, which bounds the description of a plan.
  static constexpr size_t kMaxBodyBytes = size_t{64} << 20;

  explicit Link(Fd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }
  bool has_unsent() const { return !unsent_.empty(); }
  // The other end has closed, or has sent something that is no message.
  bool broken() const { return broken_; }

  // Sends what the socket will take now, and keeps the rest for flush().
  void send(const Message& message);
  void flush();
  // The next whole message, if one has arrived.
  std::optional<Message> receive(size_t max_body_bytes);

 private:
  bool fill(size_t bytes);

  Fd socket_;
  std::string unsent_;
  std::string received_;
  bool broken_ = false;
};

}  // namespace pdc
