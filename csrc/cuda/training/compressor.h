#pragma once

#include "core/training/compressor.h"
#include "core/training/own_update.h"
#include "cuda/codecs/codec.h"
#include "cuda/training/staging.h"

namespace pdc::gpu {

// As core's. Whether a step was spoiled is known only on the device, so that is where steps are
// counted. The host needs the count in the warm-up and for OneBitAdam's refreshes. There it knows
// of every spoiled step that does not leave NaN in the weights.
class Compressor {
 public:
  Compressor(Fabric& fabric, Staging& staging, const pdc::Compressor::Options& options,
             Tensor steps, Tensor state);

  const int64_t* steps() const { return steps_.values<int64_t>(); }
  int64_t warmup_steps() const { return warmup_steps_; }
  bool is_warm() { return counted() >= warmup_steps_; }
  UpdateCount count() { return {counted(), warmup_steps_}; }
  void forget_count() { counted_.reset(); }

  // Within a transfer. Replaces the tensors by what the codec makes of their mean over replicas.
  void run(int bucket, const std::vector<Tensor>& tensors);
  void end_step(bool is_spoiled);

 private:
  struct Bucket {
    std::unique_ptr<Codec> codec;  // none on a replica that is no worker
    std::vector<Shape> shapes;
    CodecState state;
  };
  enum Flag { kBucketIsSpoiled, kStepIsSpoiled, kFlags };

  int64_t counted();

  Fabric& fabric_;
  Staging& staging_;
  const Crossing& crossing_;
  const int64_t warmup_steps_;
  const Tensor steps_, state_;
  std::optional<int64_t> counted_;
  std::vector<Bucket> buckets_;
  const Array<int> flags_;
  Scratch floats_;
};

}  // namespace pdc::gpu
