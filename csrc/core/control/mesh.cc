#include "core/control/mesh.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <tuple>

#include "core/base/error.h"
#include "core/base/hash.h"
#include "core/control/address.h"

namespace pdc {
namespace {

constexpr std::chrono::seconds kHelloTime{10};
constexpr std::chrono::seconds kVanishingTime{2};
// So that rank 0 of a large job does not flood the network while it waits for the others.
constexpr std::chrono::microseconds kPauseForEachCall{250};
constexpr std::chrono::seconds kLongestRedial{4};
constexpr const char* kPurpose = "paddle-collective control";
// What the poller reports is a peer's rank, or one of these.
constexpr int kListener = -1, kWakeup = -2;
int tag_of_stranger(int fd) { return -3 - fd; }
// Each link is read until it has no more, and flushed when it has room again.
constexpr uint32_t kLinkEvents = EPOLLIN | EPOLLOUT | EPOLLET;

uint64_t hash_of_text(std::string_view bytes) {
  uint64_t hash = bytes.size();
  for (size_t at = 0; at < bytes.size(); at += sizeof hash) {
    uint64_t word = 0;
    bytes.copy(reinterpret_cast<char*>(&word), sizeof word, at);
    hash = mix(hash, word);
  }
  return hash;
}

// A hello's number is the hash of the job's id, with these as its lowest bits; or 0 for no id.
constexpr uint64_t kIdFoundOut = 1, kHasId = 2;

uint64_t code_of_id(std::string_view id) {
  if (id.empty()) return 0;
  const bool is_found_out = id.rfind(Job::kFoundOut, 0) == 0;
  if (is_found_out) id.remove_prefix(Job::kFoundOut.size());
  return hash_of_text(id) << 2 | kHasId | (is_found_out ? kIdFoundOut : 0);
}

bool may_be_one_id(uint64_t one, uint64_t other) {
  if ((one | kIdFoundOut) == (other | kIdFoundOut)) return true;
  return (one == 0 || other == 0) && ((one | other) & kIdFoundOut) != 0;
}

Message hello_of(const Job& job) {
  uint64_t hash = 0;
  for (const std::string& endpoint : job.endpoints) hash = mix(hash, hash_of_text(endpoint));
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  const uint64_t began = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
  return {Message::Type::kHello, began, code_of_id(job.id), text(hash),
          static_cast<uint64_t>(job.rank)};
}

}  // namespace

Mesh::Mesh(const Job& job, Handler handler)
    : job_(job), hello_(hello_of(job_)), handler_(std::move(handler)), run_(hello_.channel) {
  if (job_.size() == 1) return;
  check_file_limit(job_, 3);    // one socket here, and two more while Gloo connects
  job_.key.sign(make_nonce());  // the thread could not say why that fails
  endpoint_.emplace(job_, resolver_);
  const int end_of_called = job_.rank == 0 ? job_.size() : std::min(kHubs, job_.rank);
  for (int peer = 1; peer < end_of_called; ++peer) dialling_[peer] = {};

  wakeup_ = Fd([] { return eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC); });
  checked(wakeup_.get(), "create an eventfd");
  poller_ = Fd([] { return epoll_create1(EPOLL_CLOEXEC); });
  checked(poller_.get(), "create an epoll");
  watch_listeners();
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

void Mesh::watch(int fd, uint32_t events, int tag, int operation) {
  epoll_event event{events, {}};
  event.data.fd = tag;
  epoll_ctl(poller_.get(), operation, fd, &event);
}

void Mesh::watch_listeners() {
  for (int fd : endpoint_->listeners()) watch(fd, EPOLLIN, kListener, EPOLL_CTL_ADD);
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
  const auto [call, is_new] = dialling_.emplace(peer, Dialling{});
  if (peer == 0) call->second.next = Clock::time_point::max();  // it calls us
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

std::string Mesh::refusal() const {
  std::lock_guard lock(mutex_);
  return refusals_.empty() ? "" : refusals_.begin()->second;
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

std::vector<std::string> Mesh::own_addresses() const {
  std::lock_guard lock(mutex_);
  return endpoint_ ? endpoint_->addresses(proven_) : std::vector<std::string>{};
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
      if (!endpoint_->is_settled()) {
        endpoint_->update();
        watch_listeners();
      }
      if (ready.count(kListener) > 0) {
        for (int listener : endpoint_->listeners()) admit(listener);
      }
      const auto now = Clock::now();
      strangers_.remove_if([&](Stranger& stranger) {
        const bool is_due = now >= stranger.deadline || connected_.count(stranger.dialled) > 0;
        const int tag = tag_of_stranger(stranger.handshake.link().fd());
        return (is_due || ready.count(tag) > 0) && identify(stranger);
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
  auto next = endpoint_->is_settled() ? Clock::time_point::max() : Clock::now() + kTick;
  for (const auto& entry : dialling_) next = std::min(next, entry.second.next);
  for (const Stranger& stranger : strangers_) next = std::min(next, stranger.deadline);
  if (next == Clock::time_point::max()) return -1;
  const auto wait = std::chrono::ceil<std::chrono::milliseconds>(next - Clock::now());
  return std::clamp<int64_t>(wait.count(), 0, 60'000);
}

void Mesh::dial() {
  const auto now = Clock::now();
  const auto longest = std::max<Clock::duration>(kTick, kPauseForEachCall * dialling_.size());
  for (auto& [rank, dialling] : dialling_) {
    if (now < dialling.next) continue;
    dialling.next = now + dialling.pause;
    dialling.pause = std::min(2 * dialling.pause, longest);
    // All at once: calls to an address that leads nowhere may never be refused.
    for (const std::string& address : resolver_.addresses_of(job_.address(rank))) {
      if (now >= dialling.addresses[address].next) dial_at(rank, address, dialling);
    }
  }
}

void Mesh::dial_at(int rank, const std::string& address, Dialling& dialling) {
  const SocketAddress to(address, job_.port(rank));
  Fd fd = open_stream_socket(to.family());
  if (!fd) return;
  if (connect(fd.get(), to.get(), to.length) < 0 && errno != EINPROGRESS) {
    if (!dialling.refused_since) dialling.refused_since = Clock::now();
    return;
  }
  // Some other server may have the port for now, and say nothing, so call again later.
  Backoff& backoff = dialling.addresses[address];
  backoff.next = Clock::now() + backoff.redial_after;
  backoff.redial_after = std::min(2 * backoff.redial_after, kLongestRedial);
  watch(fd.get(), kLinkEvents, tag_of_stranger(fd.get()), EPOLL_CTL_ADD);
  strangers_.push_back({Handshake::call(job_.key, kPurpose, std::move(fd), to), rank,
                        Clock::now() + kHelloTime, address});
}

void Mesh::admit(int listener) {
  for (int count = 0; count < Handshake::kAcceptsInARow; ++count) {
    Fd fd = accept_from(listener);
    if (!fd) return;
    if (strangers_.size() >= Handshake::kMaxStrangers + job_.size()) {
      // Callers that have not knocked go first, and among those the oldest.
      const auto worth = [](const Stranger& each) {
        return std::tuple(each.dialled >= 0, !each.handshake.awaits_knock(), each.deadline);
      };
      const auto least = std::min_element(
          strangers_.begin(), strangers_.end(),
          [&](const auto& one, const auto& other) { return worth(one) < worth(other); });
      if (least->dialled < 0) strangers_.erase(least);
    }
    watch(fd.get(), kLinkEvents, tag_of_stranger(fd.get()), EPOLL_CTL_ADD);
    strangers_.push_back(
        {Handshake::answer(job_.key, kPurpose, std::move(fd)), -1, Clock::now() + kHelloTime});
  }
}

void Mesh::note_refusal(Stranger& stranger, Handshake::State state) {
  // A caller does not say who it is. Of those that matter, rank 0 is the one that calls everyone.
  const int rank = std::max(stranger.dialled, 0);
  if (connected_.count(rank) > 0) return;
  const std::string other =
      stranger.dialled >= 0
          ? "the process at the endpoint of " + job_.name(rank)
          : "a caller from " + SocketAddress::of_peer(stranger.handshake.link().fd()).host();
  const bool is_first = refusals_.empty();
  refusals_[rank] = explain_refusal(state, other, job_.key);
  if (is_first) log(refusals_[rank] + " Still waiting, in case that process is not of this job.");
}

bool Mesh::is_of_this_job(const Message& hello) {
  if (hello.type != hello_.type || hello.body != hello_.body) return false;
  if (hello.rank >= job_.endpoints.size()) return false;
  if (may_be_one_id(hello.number, hello_.number)) return true;
  if (!std::exchange(has_met_other_job_, true)) {
    log(text(job_.name(hello.rank), " has another job id, and was turned away. This rank's is `",
             job_.id, "`. Give all ranks of a job the same --job_id or PADDLE_JOB_ID, and other ",
             "jobs other ports."));
  }
  return false;
}

// Returns whether the stranger is dealt with: it has become a peer, or is to be dropped.
bool Mesh::identify(Stranger& stranger) {
  const bool we_called = stranger.dialled >= 0;
  if (we_called && connected_.count(stranger.dialled) > 0) return true;
  using State = Handshake::State;
  Link& link = stranger.handshake.link();
  const State state = stranger.handshake.advance(hello_);
  std::optional<Message> hello;
  if (state == State::kProven) {
    // Never hang up after our hello: a peer that takes it late would read that as our death.
    if (we_called) stranger.deadline = Clock::time_point::max();
    hello = link.receive(hello_.body.size());
  }
  if (state == State::kOtherKey || state == State::kRelayed) {
    note_refusal(stranger, state);
  } else if (state != State::kBroken && !hello && !link.broken()) {
    return Clock::now() >= stranger.deadline;
  }

  if (dialling_.count(stranger.dialled) > 0) {
    Dialling& call = dialling_.at(stranger.dialled);
    call.addresses.erase(stranger.address);
    if (!call.refused_since) call.refused_since = Clock::now();
  }
  if (!hello || !is_of_this_job(*hello)) return true;
  const int rank = hello->rank;
  // If two ranks call each other at once, the call of the later rank stands.
  const bool is_welcome =
      rank == 0 || rank > job_.rank || (rank < job_.rank && dialling_.count(rank) == 0);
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
  link.read_ahead();
  watch(link.fd(), kLinkEvents, rank, EPOLL_CTL_MOD);
  if (job_.address(rank) != job_.address(job_.rank)) proven_.insert(local_address(link.fd()));
  links_.emplace(rank, std::move(link));
  connected_.insert(rank);
  refusals_.erase(rank);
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
