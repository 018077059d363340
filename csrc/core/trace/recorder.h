#pragma once

#include <atomic>
#include <functional>

#include "core/base/call.h"
#include "core/trace/timeline.h"

namespace pdc {

// One channel's tracks in the timeline. Times are those of Timeline::now().
class Recorder {
 public:
  // `terms` describe the channel's program or communicator, a line each.
  Recorder(std::function<void()> ask_for_time, Timeline& timeline, uint64_t channel,
           const std::vector<std::string>& terms);
  ~Recorder() { timeline_.withdraw(tracks_); }

  // Each of these three ends now.
  void step(uint64_t number, uint64_t began);
  // It was started at `arrived`, and its turn came at `began`.
  void collective(uint64_t number, const Call& call, uint64_t arrived, uint64_t began);
  void wait(uint64_t began);
  // A stall or a failure.
  void trouble(const char* kind, const std::string& words);

 private:
  enum Track { kSteps, kCollectives, kWaits, kTracks };

  using Arguments = std::initializer_list<std::pair<const char*, int64_t>>;

  void span(Track track, const char* name, uint64_t began, Arguments arguments);

  const std::function<void()> ask_for_time_;  // of the clock that all ranks are measured against
  Timeline& timeline_;
  const int tracks_;
  std::atomic<uint64_t> next_upkeep_{0};
};

}  // namespace pdc
