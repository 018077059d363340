#pragma once

#include "gloo_context.h"

namespace pdc {

// A connection in Gloo's synchronous mode, for short messages. The calling thread itself writes and
// reads, and a message needs no request: one segment and one wake-up, where a tagged transfer takes
// three segments and wakes Gloo's thread for each.
class GlooLine {
 public:
  // `socket` is another descriptor of the pair's own.
  GlooLine(GlooContext context, gloo::transport::tcp::Pair& pair, Fd socket);

  // If the message is too long, it tells the peer so instead, and returns false.
  bool send(const void* data, size_t bytes);
  // Or whether it has broken.
  bool has_message() const;
  // Sleeps. Returns what the peer's send() has returned.
  bool receive(void* data, size_t bytes);
  // From any thread: both then throw.
  void abort();

 private:
  void make_room();
  void send_from(gloo::transport::Buffer& buffer, size_t bytes);

  const GlooContext context_;
  gloo::transport::tcp::Pair& pair_;
  const Fd socket_;
  size_t limit_ = 0, longest_ = 0;
  bool is_too_long_ = false;  // which the peer sets
  // Both are kept, because the end of either kind of buffer frees its slot.
  const std::unique_ptr<gloo::transport::Buffer> own_notice_, their_notice_;
};

}  // namespace pdc
