#include "core/training/handles.h"

#include <map>

#include "core/base/error.h"
#include "core/control/process.h"

namespace pdc {
namespace {

struct Process {
  struct Plan {
    Stage stage = Stage::kNotStarted;
    std::weak_ptr<Team> team;  // the newest
    int free_seats = 0;
    bool threads_run = false;
    std::map<int, uint64_t> ops_begun;  // by thread
  };
  struct Entry {
    std::shared_ptr<Replica> replica;
    Plan* plan;
  };

  std::mutex mutex;
  std::map<int64_t, Entry> replicas;
  std::map<std::string, Plan> plans;  // by key
  int64_t last_handle = 0;
};

Process& process() {
  // Never destroyed: scopes, and the handles in them, may outlive static objects.
  static Process* const only = new Process;
  return *only;
}

// Peers that still wait in a step which this rank has dropped would never join its new start.
void report_abandoned_steps(const std::string& key) {
  std::lock_guard lock(process().mutex);
  for (const auto& [handle, entry] : process().replicas) {
    if (entry.plan == &process().plans[key]) entry.replica->report_abandoned_step();
  }
}

[[noreturn]] void refuse_one_executor(int threads) {
  throw CommunicationError(
      text("this program was transpiled for ", threads,
           " threads, so one Executor cannot run it. Use `with Replicas(plan) as replicas:` and "
           "replicas.run(), or pass threads=1."));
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
  const auto& [replica, plan] = found->second;
  const int threads = replica->seat().threads();
  if (reached == Stage::kTraining && threads > 1 && !plan->threads_run)
    refuse_one_executor(threads);
  plan->stage = std::max(plan->stage, reached);
  ++plan->ops_begun[replica->seat().thread()];
  return replica;
}

Seat take_seat(const Membership& membership) {
  std::unique_lock lock(process().mutex);
  Process::Plan& plan = process().plans[membership.key];
  if (membership.threads == 1) plan.free_seats = 1;
  if (plan.free_seats == 0) refuse_one_executor(membership.threads);
  const int thread = membership.threads - plan.free_seats--;
  if (thread > 0) return {std::shared_ptr<Team>(plan.team), thread};
  lock.unlock();
  report_abandoned_steps(membership.key);
  const auto team = std::make_shared<Team>(control_for(membership.job), membership.communicator,
                                           membership.threads);
  lock.lock();
  plan.team = team;
  return {team, thread};
}

}  // namespace

int64_t open_replica(const Membership& membership) {
  refuse_in_forked_child();
  auto replica = std::make_shared<Replica>(take_seat(membership), membership.replica);
  std::lock_guard lock(process().mutex);
  Process::Plan& plan = process().plans[membership.key];
  plan.stage = std::max(plan.stage, Stage::kStarted);
  process().replicas[++process().last_handle] = {std::move(replica), &plan};
  return process().last_handle;
}

void close_replica(int64_t handle) {
  if (is_forked_child()) return;
  std::unique_lock lock(process().mutex);
  const auto closing = process().replicas.extract(handle);
  lock.unlock();
}

void close_plan(const std::string& key) {
  if (is_forked_child()) return;
  std::vector<std::shared_ptr<Replica>> closing;  // once the lock is released
  std::lock_guard lock(process().mutex);
  auto& replicas = process().replicas;
  for (auto entry = replicas.begin(); entry != replicas.end();) {
    const bool is_its = entry->second.plan == &process().plans[key];
    if (is_its) closing.push_back(std::move(entry->second.replica));
    entry = is_its ? replicas.erase(entry) : std::next(entry);
  }
  process().plans.erase(key);
}

std::shared_ptr<Replica> find_replica(int64_t handle) { return find(handle, Stage::kStarted); }

std::shared_ptr<Replica> find_replica_for_step(int64_t handle) {
  return find(handle, Stage::kTraining);
}

bool note_feed(int64_t handle, uint64_t hash) {
  if (is_forked_child()) return false;
  std::lock_guard lock(process().mutex);
  const auto found = process().replicas.find(handle);
  return found != process().replicas.end() && found->second.replica->drift().note_feed(hash);
}

Stage stage_of(const std::string& key) {
  std::lock_guard lock(process().mutex);
  return process().plans[key].stage;
}

void expect_threads(const std::string& key, int threads) {
  std::lock_guard lock(process().mutex);
  process().plans[key].free_seats = threads;
}

void set_threads_run(const std::string& key, bool run) {
  std::lock_guard lock(process().mutex);
  process().plans[key].threads_run = run;
}

uint64_t ops_begun(const std::string& key, int thread) {
  std::lock_guard lock(process().mutex);
  return process().plans[key].ops_begun[thread];
}

void fail_team(const std::string& key, const std::string& reason) {
  std::unique_lock lock(process().mutex);
  const auto team = process().plans[key].team.lock();
  lock.unlock();
  if (team) team->channel().record_failure(reason);
}

}  // namespace pdc
