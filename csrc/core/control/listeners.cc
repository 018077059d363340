#include "core/control/listeners.h"

#include <linux/filter.h>
#include <unistd.h>

#include "core/base/error.h"

namespace pdc {

int ListenerSearch::find(const SocketAddress& address) {
  const std::string wanted = address.bytes();
  // A new descriptor is the lowest that is free, so this ends soon.
  for (const long limit = sysconf(_SC_OPEN_MAX); found_.count(wanted) == 0; ++next_) {
    if (next_ >= limit) return -1;
    int listens = 0;
    socklen_t length = sizeof listens;
    getsockopt(next_, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length);
    if (listens) found_[SocketAddress::of(next_).bytes()] = next_;
  }
  return found_[wanted];
}

void deafen(int listener) {
  sock_filter keep_nothing = BPF_STMT(BPF_RET | BPF_K, 0);
  const sock_fprog program{1, &keep_nothing};
  checked(setsockopt(listener, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program),
          "close a listener to callers");
}

}  // namespace pdc
