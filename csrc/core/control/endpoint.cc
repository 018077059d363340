#include "core/control/endpoint.h"

#include <sys/resource.h>
#include <sys/un.h>

#include <algorithm>
#include <tuple>

#include "core/base/error.h"
#include "core/control/address.h"
#include "core/control/handshake.h"

namespace pdc {
namespace {

// Enough to find the way to the rest, without every rank looking up every name.
constexpr size_t kHostsToRouteTo = 4;

bool bind_to(const Fd& socket, const SocketAddress& address) {
  return socket && bind(socket.get(), address.get(), address.length) == 0;
}

// Like a port, an abstract socket's name is one network namespace's, and goes with its process.
bool take_name(const Fd& socket, const std::string& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return socket && bind(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
}

}  // namespace

Endpoint::Endpoint(const Job& job, Resolver& resolver, bool is_elastic)
    : job_(job), resolver_(resolver), listens_(is_elastic || job.rank > 0) {
  const std::string own = job_.address(job_.rank);
  for (int rank = 0; rank < job_.size() && other_hosts_.size() < kHostsToRouteTo; ++rank) {
    if (job_.address(rank) != own) other_hosts_.insert(job_.address(rank));
  }
  if (is_address(own)) {
    other_hosts_.clear();
    hold_named({own});
    return;
  }
  std::vector<std::string> named;
  try {
    named = look_up(own);
  } catch (const CommunicationError&) {
    return;  // update() tries again
  }
  hold_named(named);
}

void Endpoint::update() {
  try {
    if (!is_resolved_) {
      const auto named = resolver_.addresses_of(job_.address(job_.rank));
      if (named.empty()) return;
      hold_named(named);
    }
    for (const std::string& host : std::set(other_hosts_)) {
      if (note_routes_to(host)) other_hosts_.erase(host);
    }
  } catch (const CommunicationError& error) {
    if (!std::exchange(has_complained_, true)) log(error.what());
  }
}

void Endpoint::hold_named(const std::vector<std::string>& addresses) {
  std::string listed;
  for (const std::string& address : addresses) {
    hold(address);
    listed += (listed.empty() ? "" : " or ") + address;
  }
  if (held_.empty()) {
    refuse(text("this machine does not have the address ", listed, ". Check this process's rank. ",
                "fleetrun takes it from the place of --host in --ips, and ignores a --host ",
                "without a dot: give it addresses or full names."));
  }
  is_resolved_ = true;
  is_named_as_loopback_ = has_only_loopback();
  if (held_.size() == 1 && !is_named_as_loopback_) other_hosts_.clear();  // there is no choice
}

bool Endpoint::hold(const std::string& address) {
  if (held_.count(address) > 0) return true;
  const std::string port = job_.port(job_.rank);
  const SocketAddress own(address, listens_ ? port : "0");
  Fd fd = open_stream_socket(own.family());
  bool is_held = bind_to(fd, own);
  if (!is_held && (errno == EADDRNOTAVAIL || errno == EAFNOSUPPORT)) return false;
  if (is_held && listens_) {
    is_held = listen(fd.get(), SOMAXCONN) == 0;
  } else if (is_held) {
    fd = Fd([] { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); });
    is_held = take_name(fd, text("paddle-collective ", port, " ", address));
  }
  if (!is_held) {
    refuse(errno_text() + ". It needs a port that no other process or earlier job holds.");
  }
  held_.emplace(address, std::move(fd));
  return true;
}

bool Endpoint::note_routes_to(const std::string& host) {
  bool has_route = false;
  for (const std::string& address : resolver_.addresses_of(host)) {
    const std::string source = source_towards(address);
    if (source.empty()) continue;
    has_route = true;
    sources_.insert(source);
    if (!is_named_as_loopback_ || is_loopback(source)) continue;
    for (const std::string& each : addresses_beside(source)) hold(each);
  }
  return has_route;
}

bool Endpoint::has_only_loopback() const {
  return std::all_of(held_.begin(), held_.end(),
                     [](const auto& entry) { return is_loopback(entry.first); });
}

void Endpoint::refuse(const std::string& cause) const {
  throw CommunicationError(text(job_.name(job_.rank), " cannot listen on its endpoint: ", cause));
}

std::vector<int> Endpoint::listeners() const {
  std::vector<int> fds;
  if (!listens_) return fds;
  for (const auto& entry : held_) fds.push_back(entry.second.get());
  return fds;
}

std::vector<std::string> Endpoint::addresses(const std::set<std::string>& proven) const {
  if (!is_settled() && has_only_loopback()) return {};
  const auto drawbacks = [&](const std::string& address) {
    const bool is_family_proven = std::any_of(proven.begin(), proven.end(), [&](const auto& each) {
      return is_ipv6(each) == is_ipv6(address);
    });
    return std::tuple(is_loopback(address), proven.count(address) == 0, !is_family_proven,
                      sources_.count(address) == 0, is_ipv6(address), address);
  };
  std::vector<std::string> all;
  for (const auto& entry : held_) all.push_back(entry.first);
  std::sort(all.begin(), all.end(),
            [&](const auto& one, const auto& other) { return drawbacks(one) < drawbacks(other); });
  return all;
}

void check_file_limit(const Job& job, int sockets_a_rank) {
  const rlim_t needed = sockets_a_rank * job.size() + 2 * Handshake::kMaxStrangers;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_cur < needed) {
    throw CommunicationError(text("a job of ", job.size(), " ranks needs ", needed,
                                  " open files a rank, but the limit is ", limit.rlim_cur,
                                  ". Raise it with `ulimit -n`."));
  }
}

}  // namespace pdc
