#include "core/training/process.h"

#include <unistd.h>

#include <cstdlib>
#include <map>

#include "core/base/error.h"

namespace pdc {
namespace {

struct Process {
  struct Entry {
    std::shared_ptr<Replica> replica;
    std::string key;
    Stage* stage;
  };

  const pid_t pid = getpid();
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<Control>> controls;  // by endpoint
  std::map<int64_t, Entry> replicas;
  std::map<std::string, Stage> stages;
  int64_t last_handle = 0;

  // A forked child has a copy of all this, but none of the threads or sockets.
  bool is_forked() const { return getpid() != pid; }
};

Process& process() {
  // Never destroyed: scopes, and the handles in them, may outlive static objects.
  static Process* const only = [] {
    std::atexit(leave_jobs);
    return new Process;
  }();
  return *only;
}

void refuse_in_forked_child() {
  if (!process().is_forked()) return;
  throw CommunicationError(
      "a forked child cannot use its parent's communicators. Start ranks with fleetrun, or with "
      "multiprocessing's \"spawn\" method.");
}

std::shared_ptr<Control> control_for(const Job& job) {
  if (job.size() == 1) return std::make_shared<Control>(job);
  std::lock_guard lock(process().mutex);
  auto& controls = process().controls;
  const std::string& endpoint = job.endpoints.at(job.rank);
  if (controls.count(endpoint) == 0) controls.emplace(endpoint, std::make_shared<Control>(job));
  if (controls[endpoint]->job().identity() != job.identity()) {
    throw CommunicationError(text("this process already uses ", endpoint, " in a job with other ",
                                  "endpoints. Give each job its own ports."));
  }
  return controls[endpoint];
}

// Peers that still wait in a step which this rank has dropped would never join its new start.
void report_abandoned_steps(const std::string& key) {
  std::lock_guard lock(process().mutex);
  for (const auto& [handle, entry] : process().replicas) {
    if (entry.key == key) entry.replica->report_abandoned_step();
  }
}

std::shared_ptr<Replica> find(int64_t handle, Stage reached) {
  refuse_in_forked_child();
  std::lock_guard lock(process().mutex);
  const auto found = process().replicas.find(handle);
  if (found == process().replicas.end()) {
    throw CommunicationError(
        "the startup program has not run in this scope since transpile(). Run it on every rank, "
        "after transpile() and before loading weights or training.");
  }
  *found->second.stage = std::max(*found->second.stage, reached);
  return found->second.replica;
}

}  // namespace

int64_t open_replica(const std::string& key, const Job& job, const Replica::Options& options) {
  refuse_in_forked_child();
  report_abandoned_steps(key);
  auto replica = std::make_shared<Replica>(control_for(job), options);
  std::lock_guard lock(process().mutex);
  Stage& stage = process().stages.emplace(key, Stage::kStarted).first->second;
  process().replicas[++process().last_handle] = {std::move(replica), key, &stage};
  return process().last_handle;
}

void close_replica(int64_t handle) {
  if (process().is_forked()) return;
  std::unique_lock lock(process().mutex);
  const auto closing = process().replicas.extract(handle);
  lock.unlock();
}

std::shared_ptr<Replica> find_replica(int64_t handle) { return find(handle, Stage::kStarted); }

std::shared_ptr<Replica> find_replica_for_step(int64_t handle) {
  return find(handle, Stage::kTraining);
}

void leave_jobs() {
  if (process().is_forked()) return;
  std::lock_guard lock(process().mutex);
  for (const auto& entry : process().controls) entry.second->leave();
}

Stage stage_of(const std::string& key) {
  std::lock_guard lock(process().mutex);
  const auto found = process().stages.find(key);
  return found == process().stages.end() ? Stage::kNotStarted : found->second;
}

}  // namespace pdc
