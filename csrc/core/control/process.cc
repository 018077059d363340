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
  std::map<std::string, std::weak_ptr<Control>> elastic;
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

[[noreturn]] void refuse_beside_elastic_job() {
  throw CommunicationError(
      "a job with min_ranks cannot have a Communicator, paddle.distributed's collectives or a "
      "second plan: a rank that comes late would wait in them alone. Leave those out, or "
      "min_ranks.");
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
  if (listeners().elastic.count(endpoint) > 0) refuse_beside_elastic_job();
  if (controls.count(endpoint) == 0) {
    Job keyed = job;
    lock.unlock();  // the source takes Python's lock, whose holder may be waiting for this one
    if (key_source.load()) keyed.key = load_job_key();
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

Key load_job_key() { return key_source.load()(); }

void keep_for_elastic_job(const std::string& endpoint, const std::weak_ptr<Control>& of_view) {
  std::lock_guard lock(listeners().mutex);
  if (listeners().controls.count(endpoint) > 0) refuse_beside_elastic_job();
  listeners().elastic[endpoint] = of_view;
}

void finish_before_leaving(void (*work)()) { last_work = work; }

void leave_jobs() {
  if (is_forked) return;
  if (const auto work = last_work.load()) work();
  std::lock_guard lock(listeners().mutex);
  for (const auto& entry : listeners().controls) entry.second->leave();
  for (const auto& entry : listeners().elastic) {
    if (const auto control = entry.second.lock()) control->leave();
  }
}

}  // namespace pdc
