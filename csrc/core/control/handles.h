// What the handles in this process's scopes stand for.
#pragma once

#include <cstdint>
#include <memory>

namespace pdc {

// Returns a handle, above zero.
int64_t open_handle(std::shared_ptr<void> owned);
void close_handle(int64_t handle);
// Null unless it is open.
std::shared_ptr<void> find_handle(int64_t handle);

}  // namespace pdc
