// The codecs of core/codecs on a device, with the same results, formats and state.
#pragma once

#include "core/codecs/codec.h"
#include "cuda/kernels/pack.h"
#include "cuda/kernels/state.h"
#include "cuda/nccl/comm_stream.h"

namespace pdc::gpu {

// For one bucket of one worker. It takes all its memory when it is made.
class Codec {
 public:
  virtual ~Codec() = default;

  // Replaces the values by their mean. If one was not finite on any worker, it sets the flag on
  // all.
  virtual void run(const std::vector<Floats>& values, CodecState state, int* flag) = 0;
};

struct CodecContext {
  cudaStream_t stream;
  const CodecGroups& codec_groups;
  const Lookup& cublas;
  std::shared_ptr<void>& shared;  // what a worker's codecs may keep for all its buckets
};

inline Table<std::function<std::unique_ptr<Codec>(const CodecSetup&, CodecContext)>> codecs(
    "codec for a GPU");

template <typename Kind, typename... Arguments>
bool add_codec(const std::string& name, Arguments... arguments) {
  return codecs.add(name, [=](const CodecSetup& setup, CodecContext context) {
    return std::make_unique<Kind>(setup, arguments..., context);
  });
}

}  // namespace pdc::gpu
