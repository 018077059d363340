// The plans of this process, each under its key: its spec, its replicas, and how far it has come.
#pragma once

#include "core/replica/replica.h"

namespace pdc {

void add_plan(const std::string& key, Spec spec);
// Closes its replicas too.
void close_plan(const std::string& key);
// Throws unless the plan is there, and has that fingerprint.
std::shared_ptr<const Spec> spec_of(const std::string& key, const std::string& fingerprint);
bool has_started(const std::string& key);

// Takes what a Replica does, but for the device.
using ReplicaFactory =
    std::function<std::shared_ptr<Replica>(HostGroup, const Spec&, std::function<void()>)>;
// Joins the job. Returns a handle.
int64_t open_replica(const std::string& key, const Job& job, Seconds timeout,
                     TransportFactory connect, ReplicaFactory make);
// For a new view of an elastic job, and the plan's spec as it is now. If it throws, the old stays.
void reopen_replica(int64_t handle, std::shared_ptr<Control> control, Seconds timeout);
// Throws an error that says what to do, unless the handle is an open one.
std::shared_ptr<Replica> find_replica(int64_t handle);
// As the drift check's, and false if the handle is not open. It does not count as an op.
bool note_feed(int64_t handle, uint64_t hash);

// For a plan with several threads. The next `threads` replicas that open form a new team.
void expect_threads(const std::string& key, int threads);
// A step that begins while they do not all run would wait for the others in vain.
void set_threads_run(const std::string& key, bool run);
// How many ops a thread of the plan's newest team has begun.
uint64_t ops_begun(const std::string& key, int thread);
// Ends the waits of that team's threads, and fails it on all ranks.
void fail_team(const std::string& key, const std::string& reason);

}  // namespace pdc
