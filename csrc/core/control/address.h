// Addresses of hosts, as numeric text such as "10.0.0.1" or "fd00::1".
#pragma once

#include <sys/socket.h>

#include <string>
#include <vector>

#include "core/base/fd.h"

namespace pdc {

// As the socket calls take it.
struct SocketAddress {
  SocketAddress(const std::string& address, const std::string& port);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }

  sockaddr_storage storage{};
  socklen_t length = 0;
};

// As opposed to a name.
bool is_address(const std::string& host);
bool is_ipv6(const std::string& address);
bool is_loopback(const std::string& address);

// Asks the system, which may take many seconds. Throws if it knows of none.
std::vector<std::string> look_up(const std::string& name);

// Of this end of a socket.
std::string local_address(int socket);
// The address from which this machine would call another, or nothing if it has no route there.
std::string source_towards(const std::string& address);
// A local address, and the others of its interface.
std::vector<std::string> addresses_beside(const std::string& address);

// Non-blocking, and without delays. Empty if there is none to be had.
Fd open_tcp_socket(int family);

}  // namespace pdc
