// The listening sockets of libraries, which take any caller and do not tell their descriptors.
#pragma once

#include <map>
#include <string>

#include "core/control/address.h"

namespace pdc {

class ListenerSearch {
 public:
  // The descriptor of this process's listener on that address, or -1.
  int find(const SocketAddress& address);

 private:
  std::map<std::string, int> found_;
  int next_ = 0;
};

// From now on it hears no call, and its owner notices nothing. Its connections go on.
void deafen(int listener);

}  // namespace pdc
