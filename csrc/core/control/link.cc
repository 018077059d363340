#include "core/control/link.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace pdc {
namespace {

struct Header {
  Message::Type type;
  uint32_t body_bytes;
  uint64_t channel;
  uint64_t number;
  uint64_t rank;
};

}  // namespace

void Link::queue(const Message& message) {
  const Header header{message.type, static_cast<uint32_t>(message.body.size()), message.channel,
                      message.number, message.rank};
  unsent_.append(reinterpret_cast<const char*>(&header), sizeof header).append(message.body);
}

void Link::flush() {
  const ssize_t sent = ::send(fd(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (sent >= 0) {
    unsent_.erase(0, sent);
  } else if (errno != EAGAIN && errno != EINTR) {
    // Not yet broken: what the peer said last, perhaps its goodbye, is still to be read.
    unsent_.clear();
    if (error_ == 0) error_ = errno;
  }
}

std::optional<Message> Link::receive(size_t max_body_bytes) {
  Header header;
  if (!fill(sizeof header)) return std::nullopt;
  std::memcpy(&header, received_.data(), sizeof header);
  broken_ = header.type < Message::Type::kHandshake || header.type > Message::Type::kStatus ||
            header.body_bytes > max_body_bytes;
  if (!fill(sizeof header + header.body_bytes)) return std::nullopt;
  Message message{header.type, header.channel, header.number,
                  received_.substr(sizeof header, header.body_bytes), header.rank};
  received_.erase(0, sizeof header + header.body_bytes);
  return message;
}

bool Link::fill(size_t bytes) {
  while (!broken_ && received_.size() < bytes) {
    char block[16384];
    const size_t wanted = reads_ahead_ ? sizeof block : bytes - received_.size();
    const ssize_t got = recv(fd(), block, std::min(sizeof block, wanted), 0);
    if (got > 0) {
      received_.append(block, got);
    } else if (got == 0 || errno != EINTR) {
      broken_ = got == 0 || errno != EAGAIN;
      if (broken_ && got < 0 && error_ == 0) error_ = errno;
      return false;
    }
  }
  return !broken_;
}

}  // namespace pdc
