#include "core/control/mesh.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstring>

#include "core/base/error.h"

namespace pdc {
namespace {

constexpr std::chrono::seconds kHelloTime{10};
constexpr size_t kMaxIdleStrangers = 64;
constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

void enable(const Fd& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.get(), level, option, &on, sizeof on);
}

Fd open_socket(int family) {
  Fd fd([&] { return socket(family, SOCK_STREAM | kSocketFlags, 0); });
  if (!fd) return fd;
  // On outgoing sockets too: one may be given the very port that a late rank is about to bind.
  enable(fd, SOL_SOCKET, SO_REUSEADDR);
  enable(fd, IPPROTO_TCP, TCP_NODELAY);
  return fd;
}

void check_file_limit(const Job& job) {
  // One socket a peer here, and up to one more in Gloo.
  const rlim_t needed = 2 * job.endpoints.size() + kMaxIdleStrangers;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_cur < needed) {
    throw CommunicationError(text("a job of ", job.size(), " ranks needs ", needed,
                                  " open files a rank, but the limit is ", limit.rlim_cur,
                                  ". Raise it with `ulimit -n`."));
  }
}

}  // namespace

Mesh::Mesh(Job job, Handler handler)
    : job_(std::move(job)),
      // The newline makes an HTTP server, which init_parallel_env() briefly runs on rank 0's port,
      // turn us away. Without it the server waits for the end of the line, and cannot stop.
      hello_{Message::Type::kHello, 0, static_cast<uint64_t>(job_.rank), job_.identity() + "\n"},
      handler_(std::move(handler)),
      peers_(job_.size()) {
  if (job_.size() == 1) return;
  check_file_limit(job_);
  for (int rank = 0; rank <= job_.rank; ++rank) addresses_.push_back(resolve(rank));

  const Address& own = addresses_.back();
  listener_ = open_socket(own.storage.ss_family);
  if (!listener_ ||
      bind(listener_.get(), reinterpret_cast<const sockaddr*>(&own.storage), own.length) < 0 ||
      listen(listener_.get(), SOMAXCONN) < 0) {
    throw CommunicationError(text(job_.name(job_.rank), " cannot listen on its endpoint: ",
                                  errno_text(), ". It needs an address of this machine, and a ",
                                  "port that no other process or earlier job holds."));
  }
  wakeup_ = Fd([] { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); });
  checked(wakeup_.get(), "create an eventfd");
  thread_ = std::thread([this] { serve(); });
}

Mesh::~Mesh() {
  if (!thread_.joinable()) return;
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  eventfd_write(wakeup_.get(), 1);
  thread_.join();
}

Mesh::Address Mesh::resolve(int rank) const {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (int error =
          getaddrinfo(job_.address(rank).c_str(), job_.port(rank).c_str(), &hints, &found)) {
    throw CommunicationError(text("cannot find the address of ", job_.name(rank), ": ",
                                  gai_strerror(error), ". Check the endpoints."));
  }
  Address address{{}, found->ai_addrlen};
  std::memcpy(&address.storage, found->ai_addr, found->ai_addrlen);
  freeaddrinfo(found);
  return address;
}

void Mesh::send(int peer, const Message& message) {
  std::lock_guard lock(mutex_);
  Peer& to = peers_[peer];
  if (!to.has_connected) to.early.push_back(message);
  if (!to.link) return;
  to.link->send(message);
  if (to.link->has_unsent()) eventfd_write(wakeup_.get(), 1);
}

void Mesh::send_to_all(const Message& message) {
  for (int peer = 0; peer < job_.size(); ++peer) {
    if (peer != job_.rank) send(peer, message);
  }
}

bool Mesh::has_connected(int peer) const {
  std::lock_guard lock(mutex_);
  return peers_[peer].has_connected;
}

void Mesh::flush() {
  const auto has_unsent = [this] {
    std::lock_guard lock(mutex_);
    return std::any_of(peers_.begin(), peers_.end(),
                       [](const Peer& peer) { return peer.link && peer.link->has_unsent(); });
  };
  const auto deadline = Clock::now() + std::chrono::seconds(1);
  while (has_unsent() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Mesh::serve() {
  for (;;) {
    Events events;
    {
      std::lock_guard lock(mutex_);
      if (stopping_) return;
      dial();
      admit();
      strangers_.remove_if([this](Stranger& stranger) { return identify(stranger); });
      events = collect();
    }
    for (const auto& [peer, message] : events) handler_(peer, message);
    await_activity();
  }
}

void Mesh::await_activity() {
  std::vector<pollfd> fds{{listener_.get(), POLLIN, 0}, {wakeup_.get(), POLLIN, 0}};
  const auto watch = [&](const Link& link) {
    fds.push_back({link.fd(), static_cast<short>(POLLIN | (link.has_unsent() ? POLLOUT : 0)), 0});
  };
  bool has_timers;
  {
    std::lock_guard lock(mutex_);
    for (const Peer& peer : peers_) {
      if (peer.link) watch(*peer.link);
    }
    for (const Stranger& stranger : strangers_) watch(stranger.link);
    has_timers =
        !strangers_.empty() || std::any_of(peers_.begin(), peers_.begin() + job_.rank,
                                           [](const Peer& peer) { return !peer.has_connected; });
  }
  poll(fds.data(), fds.size(), has_timers ? static_cast<int>(kTick.count()) : -1);
  eventfd_t ignored;
  eventfd_read(wakeup_.get(), &ignored);
}

void Mesh::dial() {
  const auto now = Clock::now();
  for (int rank = 0; rank < job_.rank; ++rank) {
    Peer& peer = peers_[rank];
    if (peer.has_connected || now < peer.next_dial) continue;
    peer.next_dial = now + kTick;
    const Address& to = addresses_[rank];
    Fd fd = open_socket(to.storage.ss_family);
    if (!fd) continue;
    if (connect(fd.get(), reinterpret_cast<const sockaddr*>(&to.storage), to.length) < 0 &&
        errno != EINPROGRESS) {
      continue;
    }
    // Some other server may have the port for now, and say nothing, so call again later. But never
    // hang up: a peer that takes this call late would read that as our death.
    peer.next_dial = now + peer.redial_after;
    peer.redial_after *= 2;
    strangers_.push_back({Link(std::move(fd)), rank, Clock::time_point::max()});
    strangers_.back().link.send(hello_);
  }
}

void Mesh::admit() {
  while (Fd fd{[&] { return accept4(listener_.get(), nullptr, nullptr, kSocketFlags); }}) {
    const auto called_us = [](const Stranger& other) { return other.dialled < 0; };
    const size_t callers = std::count_if(strangers_.begin(), strangers_.end(), called_us);
    if (callers >= kMaxIdleStrangers + peers_.size()) {
      strangers_.erase(std::find_if(strangers_.begin(), strangers_.end(), called_us));
    }
    strangers_.push_back({Link(std::move(fd)), -1, Clock::now() + kHelloTime});
  }
}

// Returns whether the stranger is dealt with: it has become a peer, or is to be dropped.
bool Mesh::identify(Stranger& stranger) {
  if (stranger.dialled >= 0 && peers_[stranger.dialled].has_connected) return true;
  Link& link = stranger.link;
  if (link.has_unsent()) link.flush();
  const auto hello = link.receive(hello_.body.size());
  if (!hello && !link.broken() && Clock::now() < stranger.deadline) return false;

  const bool we_called = stranger.dialled >= 0;
  if (we_called) {
    peers_[stranger.dialled].next_dial = Clock::now() + kTick;
    peers_[stranger.dialled].redial_after = std::chrono::seconds(1);
  }
  if (!hello || hello->type != hello_.type || hello->body != hello_.body) return true;
  const uint64_t rank = hello->number;
  const bool expected = we_called ? rank == static_cast<uint64_t>(stranger.dialled)
                                  : rank > hello_.number && rank < peers_.size();
  if (!expected || peers_[rank].has_connected) return true;

  Peer& peer = peers_[rank];
  if (!we_called) link.send(hello_);
  for (const Message& message : std::exchange(peer.early, {})) link.send(message);
  peer.link = std::move(link);
  peer.has_connected = true;
  return true;
}

Mesh::Events Mesh::collect() {
  Events events;
  for (int rank = 0; rank < job_.size(); ++rank) {
    std::optional<Link>& link = peers_[rank].link;
    if (!link) continue;
    if (link->has_unsent()) link->flush();
    while (auto message = link->receive(Link::kMaxBodyBytes)) {
      events.emplace_back(rank, std::move(message));
    }
    if (link->broken()) {
      link.reset();
      events.emplace_back(rank, std::nullopt);
    }
  }
  return events;
}

}  // namespace pdc
