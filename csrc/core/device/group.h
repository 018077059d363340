#pragma once

#include "core/base/tensor.h"
#include "core/collectives/host_group.h"

namespace pdc {

// Asynchronous collectives among all replicas, on tensors that lie on their devices. They work in
// place, on the tensors' values end to end, after all that the device has been given so far.
class Group {
 public:
  using Ticket = Team::Ticket;  // never 0
  using Waiting = Team::Waiting;
  using Weight =
      std::optional<double>;  // of this replica's values in a mean, if it takes_weights()

  virtual ~Group() = default;

  // All replicas call this before a step's first collective.
  virtual void connect() {}
  virtual bool takes_weights() const { return false; }
  virtual Ticket all_reduce(Call call, Tensors tensors, Waiting waiting, Weight weight = {}) = 0;
  // These two concern only each replica's part_of() the call's values.
  virtual Ticket reduce_scatter(const Call& call, Tensors tensors, size_t stride, Waiting waiting,
                                Weight weight = {}) = 0;
  virtual Ticket all_gather(const Call& call, Tensors tensors, size_t stride, Waiting waiting) = 0;
  // Returns when the collective has ended well, or throws.
  virtual void wait(Ticket ticket) = 0;
  // The same for all of them, and for the device's own work.
  virtual void finish() {}
  // Returns when it no longer uses any memory.
  virtual void close() {}
};

// In bytes. The last parts may be short, or empty.
inline Range part_of(DType dtype, size_t count, size_t stride, int replica) {
  const size_t first = std::min(count, replica * stride);
  return {first * size_of(dtype), std::min(stride, count - first) * size_of(dtype)};
}

inline std::vector<Buffer> parts_of(const Buffer& all, const Call& call, size_t stride,
                                    int replicas) {
  std::vector<Buffer> parts;
  for (int replica = 0; replica < replicas; ++replica) {
    parts.push_back(all.slice(part_of(call.dtype, call.count, stride, replica)));
  }
  return parts;
}

}  // namespace pdc
