#pragma once

#include <deque>

#include "core/trace/timeline.h"

namespace pdc {

// Each view of an elastic job has a timeline of its own. This keeps their number down, and tells
// each of the changes before it. A null timeline is none.
class ChangeLog {
 public:
  static constexpr size_t kMostChanges = 100, kMostTimelines = 8;

  void begin(Timeline* timeline);
  void add(Timeline* timeline, const std::string& change);

 private:
  std::deque<std::string> changes_, stems_;
};

}  // namespace pdc
