#include "core/trace/change_log.h"

namespace pdc {

void ChangeLog::begin(Timeline* timeline) {
  if (!timeline) return;
  for (stems_.push_back(timeline->stem()); stems_.size() > kMostTimelines; stems_.pop_front()) {
    Timeline::remove(stems_.front());
  }
  for (const std::string& change : changes_) timeline->note_change(change);
}

void ChangeLog::add(Timeline* timeline, const std::string& change) {
  if (!timeline) return;
  changes_.push_back(change);
  if (changes_.size() > kMostChanges) changes_.pop_front();
  timeline->note_change(change);
}

}  // namespace pdc
