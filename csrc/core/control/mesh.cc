#include "core/control/mesh.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstring>

#include "core/base/error.h"
#include "core/base/hash.h"

namespace pdc {
namespace {

constexpr std::chrono::seconds kHelloTime{10};
constexpr std::chrono::seconds kVanishingTime{2};
constexpr size_t kMaxIdleStrangers = 64;
constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
// What the poller reports is a peer's rank, or one of these.
constexpr int kListener = -1, kWakeup = -2;
int tag_of_stranger(int fd) { return -3 - fd; }
// Each link is read until it has no more, and flushed when it has room again.
constexpr uint32_t kLinkEvents = EPOLLIN | EPOLLOUT | EPOLLET;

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
  // Up to one socket a peer here, and one more in Gloo.
  const rlim_t needed = 2 * job.endpoints.size() + kMaxIdleStrangers;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_cur < needed) {
    throw CommunicationError(text("a job of ", job.size(), " ranks needs ", needed,
                                  " open files a rank, but the limit is ", limit.rlim_cur,
                                  ". Raise it with `ulimit -n`."));
  }
}

Message hello_of(const Job& job) {
  uint64_t hash = 0;
  const std::string identity = job.identity();
  for (size_t at = 0; at < identity.size(); at += sizeof hash) {
    uint64_t word = 0;
    identity.copy(reinterpret_cast<char*>(&word), sizeof word, at);
    hash = mix(hash, word);
  }
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  const uint64_t began = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
  // The newline makes an HTTP server, which init_parallel_env() briefly runs on rank 0's port,
  // turn us away. Without it the server waits for the end of the line, and cannot stop.
  return {Message::Type::kHello, began, 0, text(hash, "\n"), static_cast<uint64_t>(job.rank)};
}

}  // namespace

Mesh::Mesh(const Job& job, Handler handler)
    : job_(job), hello_(hello_of(job_)), handler_(std::move(handler)), run_(hello_.channel) {
  if (job_.size() == 1) return;
  check_file_limit(job_);
  for (int hub = 0; hub < std::min(kHubs, job_.rank); ++hub) dialling_[hub] = {resolve(hub)};

  const Address own = resolve(job_.rank);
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
  poller_ = Fd([] { return epoll_create1(EPOLL_CLOEXEC); });
  checked(poller_.get(), "create an epoll");
  watch(listener_.get(), EPOLLIN, kListener, EPOLL_CTL_ADD);
  watch(wakeup_.get(), EPOLLIN, kWakeup, EPOLL_CTL_ADD);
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

void Mesh::watch(int fd, uint32_t events, int tag, int operation) {
  epoll_event event{events, {}};
  event.data.fd = tag;
  epoll_ctl(poller_.get(), operation, fd, &event);
}

void Mesh::deliver(Link& link, const Message& message) {
  link.queue(message);
  link.flush();
}

void Mesh::send(int peer, const Message& message) {
  std::lock_guard lock(mutex_);
  if (const auto found = links_.find(peer); found != links_.end()) {
    return deliver(found->second, message);
  }
  if (Dialling* const call = want(peer)) call->early.push_back(message);
}

Mesh::Dialling* Mesh::want(int peer) {
  if (connected_.count(peer) > 0 || ended_.count(peer) > 0) return nullptr;
  const auto [call, is_new] = dialling_.emplace(peer, Dialling{{}});
  if (is_new) eventfd_write(wakeup_.get(), 1);
  return &call->second;
}

void Mesh::reach(int peer) {
  std::lock_guard lock(mutex_);
  want(peer);
}

void Mesh::give_up_on(int peer) {
  std::lock_guard lock(mutex_);
  ended_.insert(peer);
  dialling_.erase(peer);
}

void Mesh::announce(const Message& message) {
  std::lock_guard lock(mutex_);
  announced_.push_back(message);
  for (auto& entry : links_) deliver(entry.second, message);
}

void Mesh::relay(const Message& message) {
  std::lock_guard lock(mutex_);
  announced_.push_back(message);
  for (auto& entry : links_) entry.second.queue(message);
  has_relayed_ = true;
}

void Mesh::send_relayed() {
  std::lock_guard lock(mutex_);
  if (!std::exchange(has_relayed_, false)) return;
  for (auto& entry : links_) entry.second.flush();
}

bool Mesh::has_connected(int peer) const {
  std::lock_guard lock(mutex_);
  return connected_.count(peer) > 0;
}

std::vector<int> Mesh::vanished() const {
  std::lock_guard lock(mutex_);
  std::vector<int> peers;
  for (int hub = 0; hub < kHubs; ++hub) {
    if (ended_.count(hub) == 0) return peers;
  }
  for (const auto& [peer, call] : dialling_) {
    if (call.refused_since && Clock::now() - *call.refused_since > kVanishingTime) {
      peers.push_back(peer);
    }
  }
  return peers;
}

uint64_t Mesh::run() const {
  std::lock_guard lock(mutex_);
  return run_;
}

void Mesh::flush() {
  const auto has_unsent = [this] {
    std::lock_guard lock(mutex_);
    return std::any_of(links_.begin(), links_.end(),
                       [](const auto& entry) { return entry.second.has_unsent(); }) ||
           std::any_of(dialling_.begin(), dialling_.end(), [](const auto& entry) {
             return !entry.second.early.empty() && !entry.second.refused_since;
           });
  };
  const auto deadline = Clock::now() + std::chrono::seconds(1);
  while (has_unsent() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Mesh::serve() {
  for (std::set<int> ready;;) {
    Events events;
    int milliseconds;
    {
      std::lock_guard lock(mutex_);
      if (stopping_) return;
      eventfd_t ignored;
      if (ready.count(kWakeup) > 0) eventfd_read(wakeup_.get(), &ignored);
      if (ready.count(kListener) > 0) admit();
      const auto now = Clock::now();
      strangers_.remove_if([&](Stranger& stranger) {
        const bool is_due = now >= stranger.deadline || connected_.count(stranger.dialled) > 0;
        return (is_due || ready.count(tag_of_stranger(stranger.link.fd())) > 0) &&
               identify(stranger);
      });
      for (int tag : ready) tend(tag, events);
      dial();
      milliseconds = until_next_timer();
    }
    for (const auto& [peer, message] : events) handler_(peer, message);
    send_relayed();

    epoll_event found[256];
    const int count = epoll_wait(poller_.get(), found, std::size(found), milliseconds);
    ready.clear();
    for (int i = 0; i < count; ++i) ready.insert(int{found[i].data.fd});
  }
}

int Mesh::until_next_timer() const {
  auto next = Clock::time_point::max();
  for (const auto& entry : dialling_) next = std::min(next, entry.second.next);
  for (const Stranger& stranger : strangers_) next = std::min(next, stranger.deadline);
  if (next == Clock::time_point::max()) return -1;
  const auto wait = std::chrono::ceil<std::chrono::milliseconds>(next - Clock::now());
  return std::clamp<int64_t>(wait.count(), 0, 60'000);
}

void Mesh::dial() {
  const auto now = Clock::now();
  for (auto& [rank, call] : dialling_) {
    if (now < call.next) continue;
    call.next = now + kTick;
    Address& to = call.address;
    try {
      if (to.length == 0) to = resolve(rank);
    } catch (const CommunicationError& error) {
      if (call.redial_after < kHelloTime) log(error.what());
      call.next = now + (call.redial_after = kHelloTime);
      continue;
    }
    Fd fd = open_socket(to.storage.ss_family);
    if (!fd) continue;
    if (connect(fd.get(), reinterpret_cast<const sockaddr*>(&to.storage), to.length) < 0 &&
        errno != EINPROGRESS) {
      if (!call.refused_since) call.refused_since = now;
      continue;
    }
    // Some other server may have the port for now, and say nothing, so call again later. But never
    // hang up: a peer that takes this call late would read that as our death.
    call.next = now + call.redial_after;
    call.redial_after *= 2;
    watch(fd.get(), kLinkEvents, tag_of_stranger(fd.get()), EPOLL_CTL_ADD);
    strangers_.push_back({Link(std::move(fd)), rank, Clock::time_point::max()});
    deliver(strangers_.back().link, hello_);
  }
}

void Mesh::admit() {
  while (Fd fd{[&] { return accept4(listener_.get(), nullptr, nullptr, kSocketFlags); }}) {
    const auto called_us = [](const Stranger& other) { return other.dialled < 0; };
    if (strangers_.size() >= kMaxIdleStrangers + job_.size()) {
      const auto oldest = std::find_if(strangers_.begin(), strangers_.end(), called_us);
      if (oldest != strangers_.end()) strangers_.erase(oldest);
    }
    watch(fd.get(), kLinkEvents, tag_of_stranger(fd.get()), EPOLL_CTL_ADD);
    strangers_.push_back({Link(std::move(fd)), -1, Clock::now() + kHelloTime});
  }
}

// Returns whether the stranger is dealt with: it has become a peer, or is to be dropped.
bool Mesh::identify(Stranger& stranger) {
  const bool we_called = stranger.dialled >= 0;
  if (we_called && connected_.count(stranger.dialled) > 0) return true;
  Link& link = stranger.link;
  if (link.has_unsent()) link.flush();
  const auto hello = link.receive(hello_.body.size());
  if (!hello && !link.broken() && Clock::now() < stranger.deadline) return false;

  if (dialling_.count(stranger.dialled) > 0) {
    Dialling& call = dialling_.at(stranger.dialled);
    call.next = Clock::now() + kTick;
    call.redial_after = std::chrono::seconds(1);
    if (!call.refused_since) call.refused_since = Clock::now();
  }
  if (!hello || hello->type != hello_.type || hello->body != hello_.body) return true;
  if (hello->rank >= job_.endpoints.size()) return true;
  const int rank = hello->rank;
  // If two ranks call each other at once, the call of the later rank stands.
  const bool is_welcome = rank > job_.rank || (rank < job_.rank && dialling_.count(rank) == 0);
  if (connected_.count(rank) > 0 || !(we_called ? rank == stranger.dialled : is_welcome)) {
    return true;
  }
  if (rank == 0) run_ = hello->channel;
  if (!we_called) link.queue(hello_);
  adopt(rank, std::move(link));
  return true;
}

void Mesh::adopt(int rank, Link link) {
  if (const auto call = dialling_.extract(rank)) {
    for (const Message& message : call.mapped().early) link.queue(message);
  }
  // With the hello, so that a peer never has that without a goodbye that we have said.
  for (const Message& message : announced_) link.queue(message);
  link.flush();
  watch(link.fd(), kLinkEvents, rank, EPOLL_CTL_MOD);
  links_.emplace(rank, std::move(link));
  connected_.insert(rank);
}

void Mesh::tend(int rank, Events& events) {
  const auto found = links_.find(rank);
  if (found == links_.end()) return;
  Link& link = found->second;
  if (link.has_unsent()) link.flush();
  while (auto message = link.receive(Link::kMaxBodyBytes)) {
    events.emplace_back(rank, std::move(message));
  }
  if (!link.broken()) return;
  links_.erase(found);
  events.emplace_back(rank, std::nullopt);
}

}  // namespace pdc
