#pragma once

#include <atomic>

#include "core/device/group.h"
#include "core/replica/join.h"

namespace pdc {

// Counts the runs of a main program, and notices one that never reached its last op.
class Steps {
 public:
  Steps(HostGroup& host, Group& group, Join& join, std::function<void()> before_each)
      : host_(host), group_(group), join_(join), before_each_(std::move(before_each)) {}

  // It includes the present step once an algorithm has counted that.
  uint64_t count() const { return count_; }
  void set_count(uint64_t count) { count_ = count; }
  Call call(Call::Kind kind, int bucket = -1, Op op = Op::kMean) const {
    return {kind, DType::kByte, -1, bucket, op, count_};
  }

  void open();
  void close();
  // If the last step never ended, fails the job on all ranks.
  void report_abandoned();
  // The same, and throws if the job has failed.
  void require_closed();

 private:
  void fail_for_abandoned();

  HostGroup& host_;
  Group& group_;
  Join& join_;
  const std::function<void()> before_each_;
  uint64_t began_ = 0;  // for the timeline
  // Atomic, to notice a script that lets several threads into one scope.
  std::atomic<uint64_t> count_{0};
  std::atomic<bool> is_open_{false};
};

}  // namespace pdc
