#include "cuda/device/device.h"
#include "cuda/kernels/pack.h"

namespace pdc::gpu {
namespace {

class GpuGroup : public Group {
 public:
  explicit GpuGroup(CommStream& comm) : comm_(comm) {}

  void connect() override { comm_.connect(); }
  void finish() override { comm_.finish(); }
  void close() override { comm_.close(); }

  Ticket all_reduce(Call call, Tensors tensors, Waiting, Weight) override {
    return start(call, tensors, [&] {
      if (tensors.size() == 1) return comm_.all().all_reduce(tensors[0], call.op);
      const Flat flat(comm_.stream(), scratch_, tensors);
      copy(comm_.stream(), tensors, flat.parts());
      comm_.all().all_reduce(flat.whole(), call.op);
      copy(comm_.stream(), flat.parts(), tensors);
    });
  }

  Ticket reduce_scatter(const Call& call, Tensors tensors, size_t stride, Waiting,
                        Weight) override {
    const Buffer all = buffer_over(tensors);
    const Range own = part_of(call.dtype, call.count, stride, comm_.host().replica());
    return start(call, tensors, [&] {
      const Tensor flat = flat_for(call, stride);
      pack(comm_.stream(), all, flat.data);
      comm_.all().reduce_scatter(flat, call.op);
      unpack(comm_.stream(), flat.data + own.offset, all.slice(own));
    });
  }

  // What it writes lasts, so that waits until the transfer is known to have ended well.
  Ticket all_gather(const Call& call, Tensors tensors, size_t stride, Waiting) override {
    const Buffer all = buffer_over(tensors);
    const Range own = part_of(call.dtype, call.count, stride, comm_.host().replica());
    const Tensor flat = flat_for(call, stride);
    const Ticket ticket = start(call, tensors, [&] {
      pack(comm_.stream(), all.slice(own), flat.data + own.offset);
      comm_.all().all_gather(flat);
    });
    comm_.await(ticket);
    unpack(comm_.compute_stream(), flat.data, all);
    return ticket;
  }

  void wait(Ticket ticket) override {
    comm_.await(ticket);
    held_.erase(ticket);
  }

 private:
  Ticket start(const Call& call, const Tensors& tensors, const std::function<void()>& enqueue) {
    comm_.require_on_device(tensors);
    held_[0] = tensors;  // for good, if only a part of the transfer is enqueued
    const Ticket ticket = comm_.transfer(call, enqueue);
    held_[ticket] = std::exchange(held_[0], {});
    return ticket;
  }

  // NCCL takes only equal parts. Nothing reads what lies past the values' end.
  Tensor flat_for(const Call& call, size_t stride) {
    const size_t bytes = stride * comm_.host().replicas() * size_of(call.dtype);
    return {scratch_.take(comm_.stream(), bytes), bytes, call.dtype, nullptr};
  }

  CommStream& comm_;
  Scratch scratch_;
  std::map<Ticket, Tensors> held_;  // while our stream may use them
};

}  // namespace

std::unique_ptr<Group> make_group(CommStream& comm) { return std::make_unique<GpuGroup>(comm); }

}  // namespace pdc::gpu
