// The collectives in which the kernel copies once, from a peer's own memory.
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "core/collectives/shm_group.h"

namespace pdc {
namespace {

// In another one, a peer's id would name a stranger. 0 if it is not known.
uint64_t pid_namespace() {
  struct stat status{};
  return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

bool overlap(Span one, Span other) {
  const std::less<char*> is_before;
  return is_before(one.data, other.data + other.bytes) &&
         is_before(other.data, one.data + one.bytes);
}

}  // namespace

bool ShmGroup::read_from(int member, const char* source, Span to) {
  constexpr size_t kMostAtOnce = 64 << 20;
  for (size_t at = 0; at < to.bytes; at += kMostAtOnce) {
    const size_t bytes = std::min(kMostAtOnce, to.bytes - at);
    const iovec own{to.data + at, bytes}, theirs{const_cast<char*>(source) + at, bytes};
    if (process_vm_readv(offer(member).process, &own, 1, &theirs, 1, 0) != ssize_t(bytes))
      return false;
    channel_.progressed();
  }
  return true;
}

template <typename Read>
bool ShmGroup::pull(const Call& call, bool can_offer, Read read, PullTrials::Times& times) {
  static const uint64_t own_namespace = pid_namespace();
  static const pid_t own_process = getpid();
  ++collectives_;
  offer(me_) = {own_namespace, own_process, can_offer, false, times};
  greet(call);
  await_greetings(call);
  bool are_offered = true, can_read = own_namespace != 0;
  for (int member = 0; member < size_; ++member) {
    times.merge(offer(member).times);
    are_offered &= offer(member).is_made;
    can_read &= offer(member).pid_namespace == own_namespace;
  }
  offer(me_).is_refused = are_offered && !(can_read && read());
  publish(&Desk::posted, 0);
  await_all(&Desk::posted, 0);
  for (int member = 0; member < size_; ++member) can_pull_ &= !offer(member).is_refused;
  // A peer that has given up may have changed its memory as it was read. It would not come here.
  publish(&Desk::merged, 0);
  await_all(&Desk::merged, 0);
  ++rounds_before_;
  return are_offered && can_pull_;
}

template <typename Read, typename Boxed>
void ShmGroup::pull_or(const Call& call, size_t bytes, bool can_offer, Read read, Boxed boxed) {
  PullTrials& trials = trials_[{call.kind, __builtin_clzll(bytes)}];
  PullTrials::Times times = trials.times();
  const auto began = Clock::now();
  if (!trials.pulls() || !pull(call, can_offer, read, times)) boxed();
  if (!trials.is_over()) trials.note(Seconds(Clock::now() - began).count() / bytes, times);
}

void ShmGroup::pull_broadcast(const Call& call, const Buffer& buffer, const Merge& merge) {
  const int root = merge.root;
  const Range all{0, buffer.bytes()};
  offered(me_, root) = buffer.contiguous(all);
  const auto read = [&] {
    bool has_all = true;
    buffer.for_each(all, [&](char* data, size_t at, size_t bytes) {
      has_all =
          has_all && (me_ == root || read_from(root, offered(root, root) + at, {data, bytes}));
    });
    return has_all;
  };
  pull_or(call, all.bytes, me_ != root || offered(me_, root), read,
          [&] { run_boxed(call, buffer, merge); });
}

void ShmGroup::pull_exchange(const Call& call, const Routes& routes) {
  const Span own = routes.from[me_];
  const bool is_in_place = own.data == routes.to[me_].data;
  bool is_apart = true;
  for (int to = 0; to < size_; ++to) {
    offered(me_, to) = routes.to[to].data;
    for (int from = 0; from < size_; ++from) {
      is_apart &= (from == me_ && is_in_place) || !overlap(routes.from[from], routes.to[to]);
    }
  }
  const auto read = [&] {
    own.copy_from(routes.to[me_].data);
    for (int step = 1; step < size_; ++step) {
      const int peer = (me_ + step) % size_;
      if (!read_from(peer, offered(peer, me_), routes.from[peer])) return false;
    }
    return true;
  };
  pull_or(call, routes.longest, is_apart, read, [&] { exchange_boxed(call, routes); });
}

}  // namespace pdc
