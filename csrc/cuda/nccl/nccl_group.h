#pragma once

#include <atomic>
#include <mutex>

#include "core/base/clock.h"
#include "core/base/tensor.h"
#include "cuda/libraries.h"

namespace pdc::gpu {

// What NCCL says. The cause is often another rank's death, which it cannot name.
class NcclError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// One NCCL communicator. Its collectives work in place, and return when the stream has them.
// It is a nonblocking one, so that another thread can abort it whatever this one waits for.
class NcclGroup {
 public:
  struct Message {
    int peer;
    char* data;
    size_t bytes;
  };

  NcclGroup(const Nccl& nccl, cudaStream_t stream, int member, int size)
      : nccl_(nccl), stream_(stream), member_(member), size_(size) {}
  ~NcclGroup() { abort(); }

  int member() const { return member_; }
  int size() const { return size_; }

  Nccl::Id make_id() const;
  void connect(const Nccl::Id& id);

  void all_reduce(const Tensor& values, Op op);
  void reduce_to_first(const Tensor& values, Op op);
  void broadcast_from_first(const Tensor& values);
  // `values` has an equal part for each member.
  void reduce_scatter(const Tensor& values, Op op);
  void all_gather(const Tensor& values);
  // All at once. A member may send to itself.
  void exchange(const std::vector<Message>& sent, const std::vector<Message>& received);

  // Flushes what peers have yet to get, or throws at the deadline.
  void finalize(Clock::time_point deadline);

  // For any thread.
  void throw_asynchronous_error();
  // Ends its kernels, and makes all present and future calls throw.
  void abort();

 private:
  template <typename Body>
  Nccl::Result locked(Body body);
  template <typename Body>
  void issue(const char* name, Body body, Clock::time_point deadline = Clock::time_point::max());
  Nccl::Result state();
  void require_success(const char* name, Nccl::Result result) const;
  char* own_part(const Tensor& values) const {
    return values.data + values.bytes / size_ * member_;
  }

  const Nccl& nccl_;
  const cudaStream_t stream_;
  const int member_, size_;
  std::timed_mutex mutex_;  // a communicator is for one thread at a time
  std::atomic<Nccl::Comm> comm_{nullptr};
  std::atomic<bool> is_aborted_{false};
  Nccl::Comm made_ = nullptr;  // NCCL's own thread may read this for as long as it connects
};

}  // namespace pdc::gpu
