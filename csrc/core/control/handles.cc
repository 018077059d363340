#include "core/control/handles.h"

#include <map>

#include "core/base/global.h"
#include "core/control/process.h"

namespace pdc {

struct Handles {
  std::map<int64_t, std::shared_ptr<void>> open;
  int64_t last = 0;
};

int64_t open_handle(std::shared_ptr<void> owned) {
  const Global<Handles> handles;
  return handles->open.emplace(++handles->last, std::move(owned)).first->first;
}

void close_handle(int64_t handle) {
  if (is_forked_child()) return;
  const auto closing = Global<Handles>()->open.extract(handle);  // once the lock is released
}

std::shared_ptr<void> find_handle(int64_t handle) {
  refuse_in_forked_child();
  const Global<Handles> handles;
  const auto found = handles->open.find(handle);
  return found == handles->open.end() ? nullptr : found->second;
}

}  // namespace pdc
