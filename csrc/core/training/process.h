// The state that a process has only once: its listener, and the replicas that handles stand for.
#pragma once

#include <memory>
#include <string>

#include "core/training/replica.h"

namespace pdc {

// How far a plan has come in this process.
enum class Stage { kNotStarted, kStarted, kTraining };

// Joins the job. Returns a handle, above zero. `key` names the plan within this process.
int64_t open_replica(const std::string& key, const Job& job, const Replica::Options& options);
void close_replica(int64_t handle);
// Throws an error that says what to do, unless the handle is an open one.
std::shared_ptr<Replica> find_replica(int64_t handle);
// Like find_replica(), and notes that the plan has reached its first step.
std::shared_ptr<Replica> find_replica_for_step(int64_t handle);
Stage stage_of(const std::string& key);
// Tells the peers that this process is exiting, and has not died. exit() calls it.
void leave_jobs();

}  // namespace pdc
