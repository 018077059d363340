#pragma once

#include "core/codecs/codec.h"
#include "core/device/group.h"

namespace pdc {

// An all_reduce through a codec, for each of some buckets.
//
// There are two copies of the codecs' state. A step reads one and writes the other, and only the
// count of steps says which is which. So a step in which any bucket was not finite is undone by not
// counting it, even if other buckets had long been sent.
class Compressor {
 public:
  struct Setup {
    std::vector<CodecSetup> buckets;
    int64_t warmup_steps;
    Tensor steps;  // one int64
    Tensor state;  // float32, and empty on a rank that holds no worker
  };

  explicit Compressor(Setup setup) : setup_(std::move(setup)) {}
  virtual ~Compressor() = default;

  const Setup& setup() const { return setup_; }
  virtual int64_t steps() = 0;
  // A checkpoint has been loaded over the count.
  virtual void forget_steps() {}
  bool is_warm() { return steps() >= setup_.warmup_steps; }

  // Replaces the tensors by what the codec makes of their mean over replicas.
  virtual void start(Call call, int bucket, Tensors tensors, Group::Waiting waiting) = 0;
  virtual void wait(int bucket) = 0;
  // `is_spoiled` says that something else in this step was not finite.
  virtual void end_step(bool is_spoiled) = 0;

 protected:
  const Setup setup_;
};

std::unique_ptr<Compressor> make_cpu_compressor(HostGroup& host, Compressor::Setup setup);

}  // namespace pdc
