#include "core/control/congestion.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cstdint>
#include <string_view>

namespace pdc {

void avoid_bbr_on_a_short_path(int socket) {
  constexpr uint32_t kShortMicroseconds = 2000;
  char name[17] = {};
  // The kernel's tcp_info, of which older C libraries declare too little.
  struct {
    char earlier[148];
    uint32_t min_rtt;
  } info{{}, kShortMicroseconds};
  socklen_t name_bytes = sizeof name - 1, info_bytes = sizeof info;
  // On a unix socket these fail, and leave both as they are.
  getsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name, &name_bytes);
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &info_bytes);
  if (std::string_view(name) == "bbr" && info.min_rtt < kShortMicroseconds)
    setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
}

}  // namespace pdc
