#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/base/fd.h"

namespace pdc {

struct Message {
  enum class Type : uint32_t {
    // "PDC3": the protocol and its version. number: a step of the Handshake
    kHandshake = 0x33434450,
    kHello,     // channel: when the sender began; number: the job's id; body: its endpoints
    kMail,      // number: topic
    kProbe,     // asks how far the receiver has come on the channel. number: which survey
    kProgress,  // answers a probe, with its number. body: a Progress
    kTimeAsk,   // number: the sender's time
    kTime,      // answers that, with its number. channel: the sender's time
    kClosed,    // `rank` left the channel. body: its Progress
    kFailed,    // `rank` gave up on the channel. number: its last finished collective; body: why
    kGoodbye,   // `rank` is exiting of its own accord
    kDied,      // the connection to `rank` closed without a goodbye. number: whose connection
    // In an elastic job.
    kBeat,    // number: the sender's time; channel: the last such number that it has got
    kInView,  // the ballot of the view of which its next messages speak
    kReason,  // body: why the sender, a leader, cannot propose a view
    kStatus,  // body: the sender's Status
    kAbsent,  // never sent: `rank` will do no more in this view. body: why
  };

  Type type;
  uint64_t channel = 0;
  uint64_t number = 0;
  std::string body = {};
  uint64_t rank = 0;  // whom it speaks of: the sender, unless a hub passes it on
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
  // The errno with which the socket first failed, or 0.
  int error() const { return error_; }
  // Nothing past the last message has been read from it, unless read_ahead() was called.
  Fd release() { return std::move(socket_); }
  // Saves system calls. The owner must from now on receive until there is no message left.
  void read_ahead() { reads_ahead_ = true; }

  void queue(const Message& message);
  // Sends what the socket will take now, and keeps the rest.
  void flush();
  // The next whole message, if one has arrived.
  std::optional<Message> receive(size_t max_body_bytes);

 private:
  bool fill(size_t bytes);

  Fd socket_;
  std::string unsent_;
  std::string received_;
  bool broken_ = false;
  bool reads_ahead_ = false;
  int error_ = 0;
};

}  // namespace pdc
