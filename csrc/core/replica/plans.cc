#include "core/replica/plans.h"

#include <map>

#include "core/base/global.h"
#include "core/control/handles.h"
#include "core/control/process.h"

namespace pdc {
namespace {

struct RunningPlan {
  std::shared_ptr<const Spec> spec;
  std::vector<int64_t> handles;
  std::weak_ptr<Team> team;  // the newest
  int free_threads = 0;
  bool threads_run = false;
  std::map<int, uint64_t> ops_begun;  // by thread
};

// What a handle stands for.
struct OpenReplica {
  std::shared_ptr<Replica> replica;
  std::string key;
  TransportFactory connect;
  ReplicaFactory make;
};

struct AllPlans {
  std::map<std::string, RunningPlan> by_key;
};
using Plans = Global<AllPlans>;

std::shared_ptr<OpenReplica> open_under(int64_t handle) {
  return std::static_pointer_cast<OpenReplica>(find_handle(handle));
}

[[noreturn]] void refuse_one_executor(int threads) {
  throw CommunicationError(
      text("this program was transpiled for ", threads,
           " threads, so one Executor cannot run it. Use `with Replicas(plan) as replicas:` and "
           "replicas.run(), or pass threads=1."));
}

Communicator::Options options_of(const Spec& spec, Seconds timeout, TransportFactory connect) {
  Communicator::Options options;
  for (const Spec& host : spec["backend"]["hosts"].items()) options.host_of.push_back(host.whole());
  options.terms = {spec["fingerprint"].text(), spec["terms"].texts()};
  options.patience.timeout = timeout;
  options.connect = std::move(connect);
  return options;
}

HostGroup join_team(const std::string& key, const Job& job, Seconds timeout,
                    TransportFactory connect) {
  const RunningPlan plan = Plans()->by_key[key];
  const Spec& spec = *plan.spec;
  const int threads = spec["threads"].whole();
  const int thread = threads == 1 ? 0 : threads - plan.free_threads;
  if (thread == threads) refuse_one_executor(threads);
  --Plans()->by_key[key].free_threads;
  if (thread > 0) return {std::shared_ptr<Team>(plan.team), thread};
  // Peers that still wait in a step which this rank has dropped would never join its new start.
  for (const int64_t handle : plan.handles) {
    if (const auto open = open_under(handle)) open->replica->steps().report_abandoned();
  }
  Communicator::Options options = options_of(spec, timeout, std::move(connect));
  options.is_recorded = spec["min_ranks"].is_none();  // such a rank is alone until its first view
  const auto team = std::make_shared<Team>(control_for(job), options, threads);
  Plans()->by_key[key].team = team;
  return {team, thread};
}

}  // namespace

void add_plan(const std::string& key, Spec spec) {
  Plans()->by_key[key].spec = std::make_shared<Spec>(std::move(spec));
}

void close_plan(const std::string& key) {
  if (is_forked_child()) return;
  const auto handles = Plans()->by_key[key].handles;
  for (const int64_t handle : handles) close_handle(handle);
  Plans()->by_key.erase(key);
}

std::shared_ptr<const Spec> spec_of(const std::string& key, const std::string& fingerprint) {
  refuse_in_forked_child();
  const auto spec = Plans()->by_key[key].spec;
  if (spec && (*spec)["fingerprint"].text() == fingerprint) return spec;
  throw CommunicationError(
      "this startup program belongs to a plan that is gone, or to another process. Save a program "
      "before transpile(), and transpile it after loading.");
}

bool has_started(const std::string& key) { return !Plans()->by_key[key].handles.empty(); }

int64_t open_replica(const std::string& key, const Job& job, Seconds timeout,
                     TransportFactory connect, ReplicaFactory make) {
  const auto spec = Plans()->by_key[key].spec;
  const HostGroup host = join_team(key, job, timeout, connect);
  const auto before_step = [key, threads = host.threads()] {
    if (threads > 1 && !Plans()->by_key[key].threads_run) refuse_one_executor(threads);
  };
  const int64_t handle = open_handle(std::make_shared<OpenReplica>(
      OpenReplica{make(host, *spec, before_step), key, connect, make}));
  Plans()->by_key[key].handles.push_back(handle);
  return handle;
}

void reopen_replica(int64_t handle, std::shared_ptr<Control> control, Seconds timeout) {
  find_replica(handle);
  const auto open = open_under(handle);
  const auto spec = Plans()->by_key[open->key].spec;
  Communicator::Options options = options_of(*spec, timeout, open->connect);
  options.opening = Call::Kind::kElastic;
  const auto team = std::make_shared<Team>(std::move(control), options, 1);
  open->replica = open->make({team, 0}, *spec, [] {});
}

std::shared_ptr<Replica> find_replica(int64_t handle) {
  const auto open = open_under(handle);
  if (!open) {
    throw CommunicationError(
        "the startup program has not run in this scope since transpile(). Run it on every rank, "
        "after transpile() and before loading weights or training.");
  }
  if (const HostGroup& host = open->replica->host(); host.threads() > 1) {
    ++Plans()->by_key[open->key].ops_begun[host.thread()];
  }
  return open->replica;
}

bool note_feed(int64_t handle, uint64_t hash) {
  const auto open = is_forked_child() ? nullptr : open_under(handle);
  return open && open->replica->drift().note_feed(hash);
}

void expect_threads(const std::string& key, int threads) {
  Plans()->by_key[key].free_threads = threads;
}

void set_threads_run(const std::string& key, bool run) { Plans()->by_key[key].threads_run = run; }

uint64_t ops_begun(const std::string& key, int thread) {
  return Plans()->by_key[key].ops_begun[thread];
}

void fail_team(const std::string& key, const std::string& reason) {
  const auto team = Plans()->by_key[key].team.lock();
  if (team) team->channel().record_failure(reason);
}

}  // namespace pdc
