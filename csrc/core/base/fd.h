#pragma once

#include <functional>
#include <utility>

namespace pdc {

// Owns a file descriptor that forked children do not inherit. Peers learn of a rank's death when
// its sockets close, so a data-loader worker must not keep them open.
class Fd {
 public:
  Fd() = default;
  // Calls `open` while no thread can fork. A negative result gives an empty Fd, with errno intact.
  explicit Fd(const std::function<int()>& open);
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

}  // namespace pdc
