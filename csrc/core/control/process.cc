#include "core/control/process.h"

#include <pthread.h>

#include <atomic>
#include <cstdlib>

#include "core/base/error.h"

namespace pdc {
namespace {

bool is_forked = false;
std::atomic<void (*)()> last_work{nullptr};
std::atomic<Key (*)()> key_source{nullptr};

struct Listeners {
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<Control>> controls;  // by endpoint
};

Listeners& listeners() {
  // Never destroyed: scopes, and the handles in them, may outlive static objects.
  static Listeners* const all = [] {
    prepare_signing();
    std::atexit(leave_jobs);
    pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
    return new Listeners;
  }();
  return *all;
}

}  // namespace

bool is_forked_child() { return is_forked; }

void refuse_in_forked_child() {
  if (!is_forked) return;
  throw CommunicationError(
      "a forked child cannot use its parent's communicators. Start ranks with fleetrun, or with "
      "multiprocessing's \"spawn\" method.");
}

std::shared_ptr<Control> control_for(const Job& job) {
  refuse_in_forked_child();
  std::unique_lock lock(listeners().mutex);
  if (job.size() == 1) return std::make_shared<Control>(job);
  auto& controls = listeners().controls;
  const std::string& endpoint = job.endpoints.at(job.rank);
  if (controls.count(endpoint) == 0) {
    Job keyed = job;
    lock.unlock();  // the source takes Python's lock, whose holder may be waiting for this one
    if (const auto load = key_source.load()) keyed.key = load();
    lock.lock();
    if (controls.count(endpoint) == 0) controls.emplace(endpoint, std::make_shared<Control>(keyed));
  }
  if (controls[endpoint]->job().identity() != job.identity()) {
    throw CommunicationError(text("this process already uses ", endpoint, " in a job with other ",
                                  "endpoints. Give each job its own ports."));
  }
  return controls[endpoint];
}

void set_key_source(Key (*load)()) { key_source = load; }

void finish_before_leaving(void (*work)()) { last_work = work; }

void leave_jobs() {
  if (is_forked) return;
  if (const auto work = last_work.load()) work();
  std::lock_guard lock(listeners().mutex);
  for (const auto& entry : listeners().controls) entry.second->leave();
}

}  // namespace pdc
