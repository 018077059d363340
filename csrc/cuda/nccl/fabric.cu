#include <cstdlib>
#include <future>
#include <numeric>
#include <set>

#include "core/control/process.h"
#include "cuda/nccl/fabric.h"

namespace pdc::gpu {
namespace {

// How long a closing replica gives NCCL to deliver what it has sent.
constexpr std::chrono::seconds kFlushing{2};

struct OpenFabrics {
  std::mutex mutex;
  std::set<Fabric*> all;
};

OpenFabrics& open_fabrics() {
  // Never destroyed: scopes, and the handles in them, may outlive static objects.
  static OpenFabrics* const only = new OpenFabrics;
  return *only;
}

std::vector<int> numbers_below(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Device selected(Device device) {
  select_device(device.number);
  return device;
}

}  // namespace

// Each thread has a channel to its like in the other ranks. Branch 0 is the Team's.
Fabric::Fabric(Seat& seat, Device device)
    : seat_(seat),
      device_(selected(std::move(device))),
      nccl_(device_.nccl),
      watch_(
          seat.channel(),
          seat.channel().branch(1 + seat.thread(), numbers_below(seat.channel().job().size())),
          device_.number,
          {[this] { for_each_group([](NcclGroup& group) { group.throw_asynchronous_error(); }); },
           [this] { abort(); }}) {
  add_group(kAll, numbers_below(seat.replicas()));
  finish_before_leaving(close_all);
  std::lock_guard lock(open_fabrics().mutex);
  open_fabrics().all.insert(this);
}

void Fabric::close() {
  std::unique_lock lock(open_fabrics().mutex);
  const bool is_open = open_fabrics().all.erase(this) > 0;
  lock.unlock();
  if (is_open) wind_down();
}

void Fabric::close_all() {
  if (is_forked_child()) return;
  std::lock_guard lock(open_fabrics().mutex);
  std::vector<std::future<void>> closing;  // together, because NCCL's members wait for each other
  for (Fabric* each : std::exchange(open_fabrics().all, {})) {
    closing.push_back(std::async(std::launch::async, [each] { each->wind_down(); }));
  }
}

void Fabric::wind_down() {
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

cudaStream_t Fabric::stream() const {
  select_device(device_.number);
  return stream_;
}

cudaStream_t Fabric::compute_stream() const {
  select_device(device_.number);
  return device_.compute_stream();
}

void Fabric::add_group(Purpose purpose, std::vector<int> replicas) {
  const auto own = std::find(replicas.begin(), replicas.end(), seat_.replica());
  if (own == replicas.end()) return;
  std::lock_guard lock(mutex_);
  groups_[purpose] =
      std::make_unique<NcclGroup>(nccl_, stream_, own - replicas.begin(), replicas.size());
  replicas_[purpose] = std::move(replicas);
}

const Crossing& Fabric::expect_crossings() {
  const std::vector<int>& host_of = seat_.team().host_of();
  std::map<int, std::vector<int>> hosts;
  for (int replica = 0; replica < seat_.replicas(); ++replica) {
    hosts[host_of[replica / seat_.threads()]].push_back(replica);
  }
  if (hosts.size() == 1) {
    const float weight = 1.0 / host_of.size() / seat_.threads();
    return crossing_ = {&all(), nullptr, static_cast<size_t>(seat_.threads()),
                        std::vector<float>(seat_.replicas(), weight)};
  }
  std::vector<int> firsts;
  std::vector<float> weights;
  for (const auto& [number, replicas] : hosts) {
    firsts.push_back(replicas.front());
    weights.push_back(static_cast<double>(replicas.size()) / seat_.replicas());
    if (replicas.size() > 1) add_group(kHost, replicas);
  }
  add_group(kWorkers, firsts);
  return crossing_ = {groups_[kWorkers].get(), groups_[kHost].get(), 1, weights};
}

// Not in the startup program, which a rank's threads run one after another.
void Fabric::connect() {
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

void Fabric::connect(Purpose purpose) {
  NcclGroup& group = *groups_[purpose];
  const int threads = seat_.threads();
  const auto topic_of = [&](int replica) {
    return static_cast<Channel::Topic>(Channel::kNccl + purpose + kPurposes * (replica % threads));
  };
  Nccl::Id id{};
  if (group.member() == 0) {
    id = group.make_id();
    for (const int replica : replicas_[purpose]) {
      seat_.channel().post(replica / threads, topic_of(replica), {id.bytes, sizeof id});
    }
  }
  watch_.channel()
      .take_from(seat_.channel(), replicas_[purpose].front() / threads, topic_of(seat_.replica()))
      .copy(id.bytes, sizeof id);
  group.connect(id);
}

void Fabric::follow_compute() {
  order_.record(compute_stream());
  order_.hold_back(stream_);
}

void Fabric::lead_compute() {
  order_.record(stream());
  order_.hold_back(compute_stream());
}

uint64_t Fabric::transfer(const Call& call, const std::function<void()>& enqueue) {
  return watch_.transfer(call, stream(), [&] {
    follow_compute();
    enqueue();
  });
}

void Fabric::finish() {
  follow_compute();
  watch_.drain();  // first, so that no call to CUDA waits for a peer
  synchronize(stream_);
}

void Fabric::for_each_group(const std::function<void(NcclGroup&)>& visit) {
  std::lock_guard lock(mutex_);
  for (const auto& group : groups_) {
    if (group) visit(*group);
  }
}

// Together: one group's abort waits for its kernels, which may be queued behind another's.
void Fabric::abort() {
  std::vector<std::future<void>> aborts;
  for_each_group([&](NcclGroup& group) {
    aborts.push_back(std::async(std::launch::async, [this, &group] {
      cudaSetDevice(device_.number);
      group.abort();
    }));
  });
}

}  // namespace pdc::gpu
