#include "core/process_group/process_group.h"

#include "core/control/process.h"

namespace pdc {

ProcessGroup::ProcessGroup(const std::shared_ptr<Channel>& channel, Communicator::Options options)
    : channel_(channel), options_(std::move(options)), collectives_(channel, options_) {}

Communicator::Options ProcessGroup::options_for(const std::vector<int>& ranks,
                                                Call::Kind opening) const {
  Communicator::Options options = options_;
  options.opening = opening;
  options.host_of.clear();
  std::map<int, int> renumbered;
  for (int rank : ranks) {
    const int next = renumbered.size();
    options.host_of.push_back(renumbered.emplace(options_.host_of[rank], next).first->second);
  }
  return options;
}

MessageQueue& ProcessGroup::messages(int from, int to) {
  std::lock_guard lock(mutex_);
  const std::pair ends{from, to};
  if (queues_.count(ends) == 0) {
    Communicator::Options options = options_for({from, to}, Call::Kind::kMessage);
    options.serves_callers = false;
    // Subgroups count from 1.
    queues_.try_emplace(ends, channel_->branch(0, {from, to}), options);
  }
  return queues_.at(ends);
}

std::unique_ptr<ProcessGroup> ProcessGroup::subgroup(const std::vector<int>& ranks) {
  // Each rank's place in the list, as the greatest and the least that any rank gives it.
  std::vector<int32_t> places(2 * size());
  for (size_t place = 0; place < ranks.size(); ++place) {
    places.at(size() + ranks[place]) = -(places.at(ranks[place]) = place + 1);
  }
  Call call{Call::Kind::kNewGroup, DType::kInt32};
  call.op = Op::kMax;
  collectives_.run(call, Buffer(places.data(), places.size() * sizeof(int32_t)));
  for (int rank = 0; rank < size(); ++rank) {
    if (places[rank] == -places[size() + rank]) continue;
    channel_->fail(text("the lists given to new_group differ between ranks, in rank ", rank,
                        ". Every rank must pass the same list, also if it is not in it."));
  }
  std::unique_lock lock(mutex_);
  const uint64_t number = ++subgroups_;
  lock.unlock();
  if (places[rank()] == 0) return nullptr;
  return std::make_unique<ProcessGroup>(channel_->branch(number, ranks),
                                        options_for(ranks, Call::Kind::kNewGroup));
}

void ProcessGroup::abandon() {
  channel_->abandon();
  std::lock_guard lock(mutex_);
  for (auto& entry : queues_) entry.second.channel().abandon();
}

std::shared_ptr<ProcessGroup> open_group(const Job& job, const std::vector<int>& host_of,
                                         const std::string& transport, Seconds timeout,
                                         Call::Kind opening) {
  const std::string user = opening == Call::Kind::kOpen ? "a Communicator" : "static collectives";
  std::string hosts = "memory shared as";
  for (int host : host_of) hosts += text(" ", host);
  const bool spans_hosts = *std::max_element(host_of.begin(), host_of.end()) > 0;
  const std::string backend = "backend " + (spans_hosts ? transport : "shm");
  Communicator::Options options;
  options.terms = {text(user, ", ", hosts, ", ", backend), {user, hosts, backend}};
  options.host_of = host_of;
  options.connect = transport_named(transport);
  options.patience.timeout = timeout;
  options.patience.stay_awake = kStayAwake;
  options.opening = opening;
  const auto channel = std::make_shared<Channel>(control_for(job), options.patience);
  return std::make_shared<ProcessGroup>(channel, options);
}

}  // namespace pdc
