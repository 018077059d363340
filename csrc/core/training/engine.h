#pragma once

#include "core/sharding/sharded_update.h"
#include "core/training/meeting.h"
#include "core/training/own_update.h"

namespace pdc {

// Computes on one replica's tensors and moves them, where they lie: in the host's memory, or on a
// device. The Replica decides what happens when. What takes a Call works on `call.bucket`.
//
// On a device a method may return before its work is done, but whatever the framework does next
// with the same tensors comes after that work.
class Engine {
 public:
  using Tensors = std::vector<Tensor>;
  using Waiting = Team::Waiting;

  virtual ~Engine() = default;

  // The device that tensors may be on, or Tensor::kHost.
  virtual int device() const = 0;
  // For what is rare or small. `work` gets the same values in the host's memory, and returns
  // whether it has changed any.
  virtual void on_host(const Tensors& tensors, const std::function<bool(const Tensors&)>& work) = 0;
  // One for each tensor. Where reading is cheap, a sample may be the whole.
  enum class Extent { kSample, kWhole };
  virtual std::vector<uint64_t> checksums(const Tensors& tensors, Extent extent) = 0;
  // A counter is one int64, which only we change.
  virtual int64_t count_in(const Tensor& counter) = 0;
  virtual void set_count(const Tensor& counter, int64_t count) = 0;
  // A checkpoint has been loaded over the counters.
  virtual void forget_counts() {}
  // All replicas call this when a step begins.
  virtual void connect() {}
  // Returns when the steps so far have ended well, or throws.
  virtual void finish() {}
  // Returns when it no longer uses any memory.
  virtual void close() {}

  // As an Accumulator's methods.
  virtual void add_to_sums(int bucket, const Tensors& gradients) = 0;
  virtual void finish_sums(int bucket, const Tensors& gradients, int runs) = 0;
  virtual std::string sums(int bucket) = 0;
  virtual void set_sums(int bucket, std::string_view sums) = 0;

  // After wait(), the gradients are their reduction over replicas.
  virtual void start(Call call, Tensors gradients, Waiting waiting) = 0;
  virtual void wait(int bucket) = 0;

  // As a Compressor's methods. `rules` has a list for each bucket, or none.
  virtual void compress(const Compressor::Options& options, Tensor steps, Tensor state,
                        const std::vector<std::vector<UpdateRule>>& rules) = 0;
  virtual bool is_warm() = 0;
  virtual void start_packed(const Call& call, Tensors gradients, Waiting waiting) = 0;
  virtual void wait_packed(int bucket) = 0;
  virtual void end_packed_step(bool is_spoiled) = 0;
  // As OwnUpdate's prepare() and apply(), with the codec between them.
  virtual void start_update(const Call& call, Tensors gradients, const Tensors& operands,
                            Waiting waiting) = 0;
  virtual void finish_update(int bucket, const Tensors& operands) = 0;

  // As in meeting.h.
  virtual void take_snapshots(const LocalState& state) = 0;
  virtual void meet(const Call& call, const LocalState& state, OuterOptimizer outer,
                    bool is_packed) = 0;

  virtual std::unique_ptr<ShardedUpdate> shard(const ShardedUpdate::Options& options,
                                               bool accumulates) = 0;
};

// The engine must not outlive the seat.
using EngineFactory = std::function<std::unique_ptr<Engine>(Seat& seat, int buckets)>;

std::unique_ptr<Engine> make_host_engine(Seat& seat, int buckets);

}  // namespace pdc
