#pragma once

#include "core/replica/algorithm.h"

namespace pdc {

// What the ops of one transpiled program share in one scope.
class Replica {
 public:
  // `before_step` may refuse one, by throwing.
  Replica(
      HostGroup host, const Spec& spec, const DeviceFactory& make_device = make_cpu_device,
      std::function<void()> before_step = [] {});
  ~Replica() { device_->group().close(); }

  HostGroup& host() { return host_; }
  Device& device() { return *device_; }
  Join& join() { return join_; }
  Rounds& rounds() { return rounds_; }
  Steps& steps() { return steps_; }
  DriftCheck& drift() { return drift_; }
  Algorithm& algorithm() { return *algorithm_; }

  // Between steps: every rank's bytes, which are equally many.
  std::string gather_from_ranks(Call::Kind kind, std::string own);
  // After a checkpoint has been loaded into the scope.
  void resume(uint64_t steps, const std::vector<std::string_view>& sums);

 private:
  HostGroup host_;
  const std::unique_ptr<Device> device_;
  Join join_;
  Rounds rounds_;
  Steps steps_;
  DriftCheck drift_;
  const std::unique_ptr<Algorithm> algorithm_;
};

}  // namespace pdc
