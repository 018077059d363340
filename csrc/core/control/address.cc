#include "core/control/address.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cstring>
#include <map>
#include <memory>

#include "core/base/error.h"

namespace pdc {
namespace {

struct AddressInfo {
  AddressInfo(const std::string& host, const char* port, int flags) {
    addrinfo hints{};
    hints.ai_socktype = SOCK_STREAM;
    hints.ai_flags = flags;
    addrinfo* found = nullptr;
    error = getaddrinfo(host.c_str(), port, &hints, &found);
    first.reset(found);
  }

  void require(const std::string& host) const {
    if (error == 0) return;
    throw CommunicationError(text("cannot find the address of ", host, ": ", gai_strerror(error)));
  }

  int error;
  std::unique_ptr<addrinfo, void (*)(addrinfo*)> first{nullptr, freeaddrinfo};
};

// Nothing for what is no IP address.
std::string numeric(const sockaddr* address) {
  if (address == nullptr) return "";
  const int family = address->sa_family;
  if (family != AF_INET && family != AF_INET6) return "";
  const socklen_t length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  char host[NI_MAXHOST];
  return getnameinfo(address, length, host, sizeof host, nullptr, 0, NI_NUMERICHOST) ? "" : host;
}

// Its scope is one machine's name for an interface, which means nothing to a peer.
bool is_scoped(const std::string& address) { return address.find('%') != std::string::npos; }

}  // namespace

SocketAddress::SocketAddress(const std::string& address, const std::string& port) {
  const AddressInfo answer(address, port.c_str(), AI_NUMERICHOST);
  answer.require(address);
  length = answer.first->ai_addrlen;
  std::memcpy(&storage, answer.first->ai_addr, length);
}

SocketAddress SocketAddress::any_unix() {
  SocketAddress any;
  any.storage.ss_family = AF_UNIX;
  any.length = sizeof any.storage.ss_family;
  return any;
}

SocketAddress SocketAddress::of(int socket) {
  SocketAddress own;
  socklen_t room = sizeof own.storage;
  if (getsockname(socket, reinterpret_cast<sockaddr*>(&own.storage), &room) == 0) own.length = room;
  return own;
}

SocketAddress SocketAddress::of_peer(int socket) {
  SocketAddress peer;
  socklen_t room = sizeof peer.storage;
  if (getpeername(socket, reinterpret_cast<sockaddr*>(&peer.storage), &room) == 0)
    peer.length = room;
  return peer;
}

SocketAddress SocketAddress::from_bytes(const std::string& bytes) {
  SocketAddress address;
  address.length = bytes.copy(reinterpret_cast<char*>(&address.storage), sizeof address.storage);
  return address;
}

std::string SocketAddress::identity() const {
  if (family() != AF_INET6) return bytes();
  sockaddr_in6 address;
  std::memcpy(&address, &storage, sizeof address);
  address.sin6_flowinfo = address.sin6_scope_id = 0;
  return {reinterpret_cast<const char*>(&address), sizeof address};
}

std::string SocketAddress::host() const {
  return family() == AF_UNIX ? "a unix socket" : numeric(get());
}

bool is_address(const std::string& host) {
  return AddressInfo(host, nullptr, AI_NUMERICHOST).error == 0;
}

bool is_ipv6(const std::string& address) { return address.find(':') != std::string::npos; }

bool is_loopback(const std::string& address) {
  return address.rfind("127.", 0) == 0 || address == "::1";
}

std::vector<std::string> look_up(const std::string& name) {
  const AddressInfo answer(name, nullptr, 0);
  answer.require(name);
  std::vector<std::string> all, unscoped;
  for (const addrinfo* each = answer.first.get(); each != nullptr; each = each->ai_next) {
    all.push_back(numeric(each->ai_addr));
    if (!is_scoped(all.back())) unscoped.push_back(all.back());
  }
  return unscoped.empty() ? all : unscoped;
}

std::string local_address(int socket) { return numeric(SocketAddress::of(socket).get()); }

std::string source_towards(const std::string& address) {
  // To connect a datagram socket chooses a route, and sends nothing.
  const SocketAddress to(address, "9");
  const Fd probe([&] { return socket(to.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0); });
  return probe && connect(probe.get(), to.get(), to.length) == 0 ? local_address(probe.get()) : "";
}

std::vector<std::string> addresses_beside(const std::string& address) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) < 0) return {address};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::map<std::string, std::vector<std::string>> by_interface;
  std::string own;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    const std::string found = numeric(each->ifa_addr), label = each->ifa_name;
    if (found.empty() || is_scoped(found)) continue;
    const std::string name = label.substr(0, label.find(':'));  // eth0:1 is an address of eth0
    by_interface[name].push_back(found);
    if (found == address) own = name;
  }
  return own.empty() ? std::vector{address} : by_interface[own];
}

Fd open_stream_socket(int family) {
  Fd fd([&] { return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!fd || family == AF_UNIX) return fd;
  const int on = 1;
  // On outgoing sockets too: one may be given the very port that a late rank is about to bind.
  setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return fd;
}

Fd accept_from(int listener) {
  return Fd([&] { return accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
}

}  // namespace pdc
