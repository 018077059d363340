#include "core/collectives/hierarchy.h"

#include <future>
#include <thread>

#include "core/base/error.h"
#include "core/base/scheduling.h"

namespace pdc {
namespace {

// Connecting may block where we cannot reach it, so it gets a thread that can be left behind.
std::unique_ptr<Transport> connect_watched(const std::shared_ptr<Channel>& channel,
                                           const std::vector<int>& ranks, int member,
                                           const TransportFactory& connect) {
  const TransportSetup setup{
      member, static_cast<int>(ranks.size()), channel->job().address(ranks[member]),
      [=](const std::string& value) {
        for (int rank : ranks) channel->post(rank, Channel::kTransport, value);
      },
      [=](int from) { return channel->take(ranks[from], Channel::kTransport); }};
  std::promise<std::unique_ptr<Transport>> promise;
  auto connected = promise.get_future();
  std::thread thread([=, promise = std::move(promise)]() mutable {
    ask_for_prompt_wakeups();  // for the threads that the transport starts
    try {
      promise.set_value(connect(setup));
    } catch (...) {
      promise.set_exception(std::current_exception());
    }
  });
  try {
    while (connected.wait_for(kTick) != std::future_status::ready) channel->check();
  } catch (const CommunicationError&) {
    thread.detach();
    throw;
  }
  thread.join();
  try {
    return connected.get();
  } catch (const std::exception& error) {
    channel->fail_in_transport(error.what());
  }
}

}  // namespace

Hierarchy::Hierarchy(const std::shared_ptr<Channel>& channel, const std::vector<int>& host_of,
                     const TransportFactory& connect, ChunkSizes sizes)
    : host_of_(host_of),
      host_(host_of.at(channel->job().rank)),
      slice_bytes_(sizes.slice),
      hosts_(*std::max_element(host_of.begin(), host_of.end()) + 1) {
  for (size_t rank = 0; rank < host_of.size(); ++rank) hosts_[host_of[rank]].push_back(rank);
  std::vector<int> leaders;
  for (const auto& ranks : hosts_) {
    leaders.push_back(ranks.at(0));
    largest_host_ = std::max(largest_host_, ranks.size());
  }
  if (hosts_[host_].size() > 1) shm_.emplace(*channel, hosts_[host_], sizes.shm_round);
  if (spans_hosts() && leaders[host_] == channel->job().rank) {
    net_.emplace(*channel, leaders, connect_watched(channel, leaders, host_, connect),
                 sizes.net_round);
  }
}

void Hierarchy::abort() {
  if (net_) net_->abort();
}

void Hierarchy::run(const Call& call, const Buffer& buffer) {
  if (!spans_hosts() || largest_host_ == 1) return run_slice(call, buffer);
  size_t offset = 0;
  do {
    const size_t bytes = std::min(slice_bytes_, buffer.bytes() - offset);
    run_slice(call, buffer.slice({offset, bytes}));
    offset += bytes;
  } while (offset < buffer.bytes());
}

void Hierarchy::run_slice(const Call& call, const Buffer& buffer) {
  // The mean is taken in two parts, so that a host's sum cannot overflow a half float.
  Merge inside{call.dtype, call.share_of(largest_host_)};
  Merge across{call.dtype, static_cast<double>(largest_host_) / host_of_.size()};
  if (call.kind == Call::Kind::kSum) across.scale = 1;
  if (call.root >= 0) {
    const std::vector<int>& ranks = hosts_[host_];
    across.root = host_of_[call.root];
    inside.root =
        across.root == host_ ? std::find(ranks.begin(), ranks.end(), call.root) - ranks.begin() : 0;
  }

  if (shm_) {
    // Also where it has nothing to give to a broadcast: this is where its ranks compare calls.
    shm_->run(call, buffer, inside);
  } else if (call.root < 0 && largest_host_ > 1) {
    Merger(inside, buffer, 0, Merger::Results::kToBuffer)({0, buffer.bytes()}, {nullptr});
  }
  if (net_) net_->run(call, buffer, across);
  if (shm_ && spans_hosts()) shm_->run(call, buffer, Merge{call.dtype, 1, 0});
}

}  // namespace pdc
