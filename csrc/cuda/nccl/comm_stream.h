#pragma once

#include <optional>

#include "core/device/device.h"
#include "cuda/nccl/nccl_group.h"
#include "cuda/nccl/watch.h"

namespace pdc::gpu {

// What the framework knows of a replica's GPU.
struct Gpu {
  int number;
  std::function<cudaStream_t()> compute_stream;
  Lookup nccl, cublas;
};

// The replicas between which packed bytes travel: all of the only host, or the first of each of
// several. As on the CPU, a member's first worker serves its chunks.
struct CodecGroups {
  NcclGroup* workers = nullptr;  // null for a replica that is no worker
  NcclGroup* host = nullptr;     // null unless this host first takes a mean of its own
  size_t workers_per_member = 1;
  std::vector<float> weights;  // by worker
};

// One replica's way to the others: a stream of its own, and NCCL on it.
class CommStream {
 public:
  CommStream(HostGroup& host, Gpu device);
  ~CommStream() { close(); }

  const Gpu& device() const { return device_; }
  HostGroup& host() const { return host_; }
  // These two also make the GPU this thread's.
  cudaStream_t stream() const;
  cudaStream_t compute_stream() const;
  NcclGroup& all() { return *groups_[kAll]; }

  // Before connect(), on all replicas or none.
  const CodecGroups& expect_codecs();
  // All replicas call it together. Only the first call does anything.
  void connect();

  // Puts what our stream is given next after the compute stream's work, or the other way round.
  void follow_compute();
  void lead_compute();
  // `enqueue` may use the groups, and is ordered as by follow_compute(). Returns a number.
  uint64_t transfer(const Call& call, const std::function<void()>& enqueue);
  // Makes the host wait for one transfer. An abort lets a stream go on with values that
  // never arrived, so nothing that lasts may be written from a transfer's results before this.
  void await(uint64_t transfer) { watch_.await(transfer); }
  // For tensors that kernels are to be given.
  void require_on_device(const Tensors& tensors) const;
  // Makes the host wait for both streams.
  void finish();
  // As Device::on_host(), after finish().
  void on_host(const Tensors& tensors, const Device::Work& work);
  // Waits for our stream, and lets go of NCCL. It never throws.
  void close();

 private:
  enum Purpose { kAll, kHost, kWorkers, kPurposes };

  static void close_all();
  void add_group(Purpose purpose, std::vector<int> replicas);
  void connect(Purpose purpose);
  void for_each_group(const std::function<void(NcclGroup&)>& visit);
  void abort();
  void wind_down();

  HostGroup& host_;
  const Gpu device_;
  const Nccl nccl_;
  const Stream stream_;
  Event order_;
  Scratch staging_;
  std::mutex mutex_;  // for adding groups while the watch looks at them
  std::array<std::unique_ptr<NcclGroup>, kPurposes> groups_;
  std::array<std::vector<int>, kPurposes> replicas_;
  CodecGroups codec_groups_;
  bool is_connected_ = false;
  Watch watch_;  // last: its thread uses the groups
};

}  // namespace pdc::gpu
