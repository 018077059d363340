// The replicas that the handles of this process stand for, and how far each plan has come.
#pragma once

#include <memory>
#include <string>

#include "core/training/replica.h"

namespace pdc {

// How far a plan has come in this process.
enum class Stage { kNotStarted, kStarted, kTraining };

struct Membership {
  std::string key;  // names the plan within this process
  Job job;
  int threads = 1;
  Communicator::Options communicator;
  Replica::Options replica;
};

// Joins the job. Returns a handle, above zero.
int64_t open_replica(const Membership& membership);
void close_replica(int64_t handle);
// Closes all replicas of a plan whose programs are gone.
void close_plan(const std::string& key);
// Throws an error that says what to do, unless the handle is an open one.
std::shared_ptr<Replica> find_replica(int64_t handle);
// Like find_replica(), and notes that the plan has reached its first step.
std::shared_ptr<Replica> find_replica_for_step(int64_t handle);
// As the drift check's, and false if the handle is not open. It does not count as an op.
bool note_feed(int64_t handle, uint64_t hash);
Stage stage_of(const std::string& key);

// For a plan with several threads. The next `threads` replicas that open form a new team.
void expect_threads(const std::string& key, int threads);
// A step that begins while they do not all run would wait for the others in vain.
void set_threads_run(const std::string& key, bool run);
// How many ops a thread of the plan's newest team has begun.
uint64_t ops_begun(const std::string& key, int thread);
// Ends the waits of that team's threads, and fails it on all ranks.
void fail_team(const std::string& key, const std::string& reason);

}  // namespace pdc
