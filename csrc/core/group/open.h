// Opens Groups of the whole job, and keeps those that a handle in a scope stands for.
#pragma once

#include "core/group/group.h"

namespace pdc {

// Returns when all ranks have arrived. `opening` is kOpen for a user's Communicator, and kInit for
// that of a startup program.
std::shared_ptr<Group> open_group(const Job& job, const std::vector<int>& host_of, Seconds timeout,
                                  Call::Kind opening);

// Returns a handle, above zero.
int64_t keep_group(std::shared_ptr<Group> group);
void drop_group(int64_t handle);
// Throws an error that says what to do, unless the handle is a kept one.
std::shared_ptr<Group> find_group(int64_t handle);

// How hosts connect. Gloo is inside Paddle, so the shim provides this when it is loaded.
TransportFactory& network();

}  // namespace pdc
