// A process has one listener for each of its endpoints, shared by its programs and communicators.
#pragma once

#include <memory>

#include "core/control/control.h"

namespace pdc {

std::shared_ptr<Control> control_for(const Job& job);
// How that gets the key for a new endpoint. It is in no program, so ops cannot bring it.
void set_key_source(Key (*load)());
Key load_job_key();
// From now on control_for() refuses that endpoint. Throws if it already serves it.
void keep_for_elastic_job(const std::string& endpoint, const std::weak_ptr<Control>& of_view);

// Whether this is a forked child of a process that has joined a job. It has a copy of all that
// process's objects, but none of their threads or sockets.
bool is_forked_child();
void refuse_in_forked_child();

// Tells the peers that this process is exiting, and has not died. exit() calls it.
void leave_jobs();
// That first calls `work`, for transfers that a device has yet to finish.
void finish_before_leaving(void (*work)());

}  // namespace pdc
