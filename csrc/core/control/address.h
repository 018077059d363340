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
  // To bind a socket to this gives it a free name in the abstract namespace.
  static SocketAddress any_unix();
  // Of this end of a socket, and of the other. Empty if it has none.
  static SocketAddress of(int socket);
  static SocketAddress of_peer(int socket);
  static SocketAddress from_bytes(const std::string& bytes);

  std::string bytes() const { return {reinterpret_cast<const char*>(&storage), length}; }
  // The same on every machine.
  std::string identity() const;
  // For messages.
  std::string host() const;
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }

  sockaddr_storage storage{};
  socklen_t length = 0;

 private:
  SocketAddress() = default;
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
Fd open_stream_socket(int family);
// Non-blocking. Empty if nobody calls.
Fd accept_from(int listener);

}  // namespace pdc
