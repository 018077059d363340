#include "core/control/callers.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <mutex>
#include <set>
#include <thread>

#include "core/base/clock.h"

namespace pdc {
namespace {

struct Callers {
  std::mutex mutex;
  std::set<long> noted;
  std::atomic<int (*)(const std::vector<long>&)> count{nullptr};
};

Callers& callers() {
  // Never destroyed: threads may outlive static objects.
  static Callers* const only = new Callers;
  return *only;
}

struct Caller {
  Caller() {
    std::lock_guard lock(callers().mutex);
    callers().noted.insert(id);
  }
  ~Caller() {
    if (process != getpid()) return;  // after a fork, nobody may be left to release the lock
    std::lock_guard lock(callers().mutex);
    callers().noted.erase(id);
  }

  const long id = syscall(SYS_gettid);
  const pid_t process = getpid();
};

}  // namespace

void note_caller() { thread_local const Caller own; }

void set_caller_counter(int (*count)(const std::vector<long>&)) { callers().count = count; }

bool are_all_callers(int threads) {
  const auto count = callers().count.load();
  if (threads == 0 || count == nullptr) return threads > 0;
  std::unique_lock lock(callers().mutex);
  const std::vector<long> noted(callers().noted.begin(), callers().noted.end());
  lock.unlock();
  // On a thread of its own: the runtime may be busy, and runs signal handlers on its main thread.
  std::packaged_task<int()> task([=] { return count(noted); });
  std::future<int> counted = task.get_future();
  std::thread(std::move(task)).detach();
  return counted.wait_for(4 * kTick) == std::future_status::ready && counted.get() <= threads;
}

}  // namespace pdc
