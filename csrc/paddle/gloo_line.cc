#include "gloo_line.h"

#include <poll.h>
#include <sys/socket.h>

#include "core/base/error.h"

namespace pdc {
namespace {

enum Slot { kMessage, kNotice };
constexpr bool kYes = true;

// Two peers that both send would wait for each other, unless their kernels take all of it.
constexpr int kMostBytes = 400 << 10;

}  // namespace

GlooLine::GlooLine(GlooContext context, gloo::transport::tcp::Pair& pair, Fd socket)
    : context_(std::move(context)),
      pair_(pair),
      socket_(std::move(socket)),
      own_notice_(pair.createSendBuffer(kNotice, const_cast<bool*>(&kYes), sizeof kYes)),
      their_notice_(pair.createRecvBuffer(kNotice, &is_too_long_, sizeof is_too_long_)) {
  const timeval never{};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    checked(setsockopt(socket_.get(), SOL_SOCKET, option, &never, sizeof never), "set a timeout");
  make_room();
  int granted = 0;
  socklen_t length = sizeof granted;
  checked(getsockopt(socket_.get(), SOL_SOCKET, SO_SNDBUF, &granted, &length), "size a socket");
  limit_ = granted / 2;  // the rest is for the kernel's records
}

void GlooLine::make_room() {
  checked(setsockopt(socket_.get(), SOL_SOCKET, SO_SNDBUF, &kMostBytes, sizeof kMostBytes),
          "size a socket");
}

bool GlooLine::send(const void* data, size_t bytes) {
  if (bytes > limit_) {
    send_from(*own_notice_, sizeof kYes);
    return false;
  }
  send_from(*pair_.createSendBuffer(kMessage, const_cast<void*>(data), bytes), bytes);
  return true;
}

void GlooLine::send_from(gloo::transport::Buffer& buffer, size_t bytes) {
  static_cast<gloo::transport::tcp::Buffer&>(buffer).send(0, bytes, 0);
  // Gloo fits the socket's buffer to a message that is the longest so far.
  if (bytes > longest_) longest_ = bytes, make_room();
}

bool GlooLine::has_message() const {
  pollfd watched{socket_.get(), POLLIN, 0};
  return poll(&watched, 1, 0) > 0;
}

bool GlooLine::receive(void* data, size_t bytes) {
  const auto buffer = pair_.createRecvBuffer(kMessage, data, bytes);
  pair_.recv();
  return !std::exchange(is_too_long_, false);
}

void GlooLine::abort() { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace pdc
