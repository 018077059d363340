#include "core/collectives/net/wires.h"

#include <future>
#include <thread>

#include "core/base/error.h"
#include "core/base/scheduling.h"
#include "core/control/own_address.h"

namespace pdc {

Wires::Wires(std::shared_ptr<Channel> channel, std::vector<int> ranks, TransportFactory connect,
             Channel::Topic topic)
    : channel_(std::move(channel)),
      ranks_(std::move(ranks)),
      pattern_{int(ranks_.size()),
               int(std::find(ranks_.begin(), ranks_.end(), channel_->job().rank) - ranks_.begin())},
      connect_(std::move(connect)),
      topic_(topic),
      address_(choose_own_address(*channel_, ranks_)) {
  std::vector<int> near_peers;
  for (int member = 0; member < pattern_.size; ++member) {
    if (member != pattern_.me)
      (pattern_.is_near(member) ? near_peers : far_peers_).push_back(member);
  }
  near_ = this->connect(near_peers, topic_);
}

void Wires::reach_all() {
  auto transport = connect(far_peers_, Channel::Topic(topic_ + 1));
  std::lock_guard lock(mutex_);
  channel_->check_usable();  // an abort() until now has missed this transport
  far_ = std::move(transport);
}

// Connecting may block where we cannot reach it, so it gets a thread that can be left behind.
std::unique_ptr<Transport> Wires::connect(const std::vector<int>& peers, Channel::Topic topic) {
  const auto channel = channel_;
  const auto ranks = ranks_;
  const TransportSetup setup{
      {pattern_.me, pattern_.size, peers, address_, channel->key(),
       [=](int to, const std::string& value) { channel->post(ranks[to], topic, value); },
       [=](int from) { return channel->take(ranks[from], topic); }, [=] { channel->check(); }},
      topic == topic_};
  std::promise<std::unique_ptr<Transport>> promise;
  auto connected = promise.get_future();
  std::thread thread([setup, connect = connect_, promise = std::move(promise)]() mutable {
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
  } catch (const CommunicationError& error) {
    channel->fail(error.what());  // it has a cause of its own, which is not the network
  } catch (const std::exception& error) {
    channel->fail_in_transport(error.what());
  }
}

void Wires::await(Transfers& transfers) {
  for (const auto& transfer : transfers) {
    transfer->wait();
    channel_->progressed();
  }
  transfers.clear();
}

void Wires::abort() {
  if (near_) near_->abort();
  std::lock_guard lock(mutex_);
  if (far_) far_->abort();
}

}  // namespace pdc
