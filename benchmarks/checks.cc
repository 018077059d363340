// Lets checks.py time what the drift check does in an update that has no full check.
#include "core/training/replica.h"

namespace {

pdc::Replica& replica() {
  static pdc::Replica only = [] {
    pdc::Communicator::Options options;
    options.host_of = {0};
    const auto control = std::make_shared<pdc::Control>(pdc::Job{0, {"127.0.0.1:6170"}, ""});
    return pdc::Replica({std::make_shared<pdc::Team>(control, options, 1), 0}, {});
  }();
  return only;
}

}  // namespace

extern "C" void sample(char* const* data, const size_t* bytes, size_t count, size_t calls) {
  static uint64_t step = 0;
  static const auto owner = std::make_shared<int>();
  std::vector<pdc::Tensor> tensors;
  for (size_t i = 0; i < count; ++i)
    tensors.push_back({data[i], bytes[i], pdc::DType::kByte, owner});
  replica().drift().offer_sample(++step, tensors);
  const pdc::Channel& channel = replica().seat().channel();
  pdc::Call call;
  call.step = step;
  for (size_t i = 0; i < calls; ++i) channel.hear(call, 0, channel.announce(call));
  replica().drift().heed_samples();
}
