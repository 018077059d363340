#include "core/replica/replica.h"

namespace pdc {

Replica::Replica(HostGroup host, const Spec& spec, const DeviceFactory& make_device,
                 std::function<void()> before_step)
    : host_(std::move(host)),
      device_(make_device(host_)),
      join_(host_),
      rounds_(host_, !spec["min_ranks"].is_none()),
      steps_(host_, device_->group(), join_, std::move(before_step)),
      drift_(host_, *device_, spec["watched"].texts(), spec["trained"].whole()),
      algorithm_(algorithms().at(spec["algorithm"].text())(*this, spec)) {}

std::string Replica::gather_from_ranks(Call::Kind kind, std::string own) {
  steps_.require_closed();
  // A checkpoint must not have the results of a transfer that has failed.
  device_->group().finish();
  return host_.team().gather_from_ranks({kind}, std::move(own));
}

void Replica::resume(uint64_t steps, const std::vector<std::string_view>& sums) {
  steps_.set_count(steps);
  algorithm_->resume(sums);
  drift_.restart();
}

}  // namespace pdc
