// Lets checks.py time what the drift check does in an update that has no full check.
#include "core/replica/drift.h"

namespace {

struct Alone {
  static pdc::HostGroup group() {
    pdc::Communicator::Options options;
    options.host_of = {0};
    const auto control = std::make_shared<pdc::Control>(pdc::Job{0, {"127.0.0.1:6170"}, ""});
    return {std::make_shared<pdc::Team>(control, options, 1), 0};
  }

  pdc::HostGroup host = group();
  std::unique_ptr<pdc::Device> device = pdc::make_cpu_device(host);
  pdc::DriftCheck drift{host, *device, {}, 0};
};

}  // namespace

extern "C" void sample(char* const* data, const size_t* bytes, size_t count, size_t calls) {
  static Alone alone;
  static uint64_t step = 0;
  static const auto owner = std::make_shared<int>();
  std::vector<pdc::Tensor> tensors;
  for (size_t i = 0; i < count; ++i)
    tensors.push_back({data[i], bytes[i], pdc::DType::kByte, owner});
  alone.drift.offer_sample(++step, tensors);
  const pdc::Channel& channel = alone.host.channel();
  pdc::Call call;
  call.step = step;
  for (size_t i = 0; i < calls; ++i) channel.hear(call, 0, channel.announce(call));
  alone.drift.heed_samples();
}
