#include <cstdlib>
#include <future>
#include <numeric>
#include <set>

#include "core/base/global.h"
#include "core/control/process.h"
#include "cuda/nccl/comm_stream.h"

namespace pdc::gpu {
namespace {

// How long a closing replica gives NCCL to deliver what it has sent.
constexpr std::chrono::seconds kFlushing{2};

struct OpenStreams {
  std::set<CommStream*> all;
};

std::vector<int> numbers_below(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Gpu selected(Gpu device) {
  select_device(device.number);
  return device;
}

}  // namespace

// Each thread has a channel to its like in the other ranks. Branch 0 is the Team's.
CommStream::CommStream(HostGroup& host, Gpu device)
    : host_(host),
      device_(selected(std::move(device))),
      nccl_(device_.nccl),
      watch_(
          host.channel(),
          host.channel().branch(1 + host.thread(), numbers_below(host.channel().job().size())),
          device_.number,
          {[this] { for_each_group([](NcclGroup& group) { group.throw_asynchronous_error(); }); },
           [this] { abort(); }}) {
  add_group(kAll, numbers_below(host.replicas()));
  finish_before_leaving(close_all);
  Global<OpenStreams>()->all.insert(this);
}

void CommStream::close() {
  const bool is_open = Global<OpenStreams>()->all.erase(this) > 0;
  if (is_open) wind_down();
}

void CommStream::close_all() {
  if (is_forked_child()) return;
  const Global<OpenStreams> open;
  std::vector<std::future<void>> closing;  // together, because NCCL's members wait for each other
  for (CommStream* each : std::exchange(open->all, {})) {
    closing.push_back(std::async(std::launch::async, [each] { each->wind_down(); }));
  }
}

void CommStream::wind_down() {
  watch_.stop();
  cudaSetDevice(device_.number);
  try {
    for_each_group([until = Clock::now() + kFlushing](NcclGroup& group) { group.finalize(until); });
  } catch (const NcclError&) {
    // A peer that misses something says so itself.
  }
  // Unlike ncclCommDestroy, this cannot wait for a peer.
  abort();
  cudaStreamSynchronize(stream_);
}

cudaStream_t CommStream::stream() const {
  select_device(device_.number);
  return stream_;
}

cudaStream_t CommStream::compute_stream() const {
  select_device(device_.number);
  return device_.compute_stream();
}

void CommStream::add_group(Purpose purpose, std::vector<int> replicas) {
  const auto own = std::find(replicas.begin(), replicas.end(), host_.replica());
  if (own == replicas.end()) return;
  std::lock_guard lock(mutex_);
  groups_[purpose] =
      std::make_unique<NcclGroup>(nccl_, stream_, own - replicas.begin(), replicas.size());
  replicas_[purpose] = std::move(replicas);
}

const CodecGroups& CommStream::expect_codecs() {
  const std::vector<int>& host_of = host_.team().host_of();
  std::map<int, std::vector<int>> hosts;
  for (int replica = 0; replica < host_.replicas(); ++replica) {
    hosts[host_of[replica / host_.threads()]].push_back(replica);
  }
  if (hosts.size() == 1) {
    const float weight = 1.0 / host_of.size() / host_.threads();
    return codec_groups_ = {&all(), nullptr, static_cast<size_t>(host_.threads()),
                            std::vector<float>(host_.replicas(), weight)};
  }
  std::vector<int> firsts;
  std::vector<float> weights;
  for (const auto& [number, replicas] : hosts) {
    firsts.push_back(replicas.front());
    weights.push_back(static_cast<double>(replicas.size()) / host_.replicas());
    if (replicas.size() > 1) add_group(kHost, replicas);
  }
  add_group(kWorkers, firsts);
  return codec_groups_ = {groups_[kWorkers].get(), groups_[kHost].get(), 1, weights};
}

// Not in the startup program, which a rank's threads run one after another.
void CommStream::connect() {
  if (std::exchange(is_connected_, true)) return;
  watch_.channel().forget_interrupts();
  transfer({Call::Kind::kInit}, [&] {
    for (const Purpose purpose : {kAll, kHost, kWorkers}) {
      if (groups_[purpose]) connect(purpose);
    }
  });
  // A script may end with transfers under way. Only from here on does ours run before the exit
  // handlers of CUDA and NCCL.
  [[maybe_unused]] static const int registered = std::atexit(close_all);
}

void CommStream::connect(Purpose purpose) {
  NcclGroup& group = *groups_[purpose];
  const int threads = host_.threads();
  const auto topic_of = [&](int replica) {
    return static_cast<Channel::Topic>(Channel::kNccl + purpose + kPurposes * (replica % threads));
  };
  Nccl::Id id{};
  if (group.member() == 0) {
    id = group.make_id();
    for (const int replica : replicas_[purpose]) {
      host_.channel().post(replica / threads, topic_of(replica), {id.bytes, sizeof id});
    }
  }
  watch_.channel()
      .take_from(host_.channel(), replicas_[purpose].front() / threads, topic_of(host_.replica()))
      .copy(id.bytes, sizeof id);
  group.connect(id);
}

void CommStream::follow_compute() {
  order_.record(compute_stream());
  order_.hold_back(stream_);
}

void CommStream::lead_compute() {
  order_.record(stream());
  order_.hold_back(compute_stream());
}

uint64_t CommStream::transfer(const Call& call, const std::function<void()>& enqueue) {
  return watch_.transfer(call, stream(), [&] {
    follow_compute();
    enqueue();
  });
}

void CommStream::require_on_device(const std::vector<Tensor>& tensors) const {
  for (const Tensor& tensor : tensors) {
    if (tensor.bytes == 0 || tensor.device == device_.number) continue;
    throw CommunicationError(text(
        "the nccl backend works on GPU ", device_.number,
        ", where the startup program ran, but a parameter or gradient is on the CPU. Run both "
        "programs with that GPU's executor, and keep device_guard(\"cpu\") away from parameters."));
  }
}

void CommStream::finish() {
  follow_compute();
  watch_.drain();  // first, so that no call to CUDA waits for a peer
  synchronize(stream_);
}

void CommStream::for_each_group(const std::function<void(NcclGroup&)>& visit) {
  std::lock_guard lock(mutex_);
  for (const auto& group : groups_) {
    if (group) visit(*group);
  }
}

// Together: one group's abort waits for its kernels, which may be queued behind another's.
void CommStream::abort() {
  std::vector<std::future<void>> aborts;
  for_each_group([&](NcclGroup& group) {
    aborts.push_back(std::async(std::launch::async, [this, &group] {
      cudaSetDevice(device_.number);
      group.abort();
    }));
  });
}

}  // namespace pdc::gpu
