#include "core/group/open.h"

#include "core/base/error.h"
#include "core/control/process.h"

namespace pdc {
namespace {

struct Kept {
  std::mutex mutex;
  std::map<int64_t, std::shared_ptr<Group>> groups;
  int64_t last_handle = 0;
};

Kept& kept() {
  // Never destroyed: scopes, and the handles in them, may outlive static objects.
  static Kept* const only = new Kept;
  return *only;
}

}  // namespace

std::shared_ptr<Group> open_group(const Job& job, const std::vector<int>& host_of, Seconds timeout,
                                  Call::Kind opening) {
  const std::string user = opening == Call::Kind::kOpen ? "a Communicator" : "static collectives";
  std::string hosts = "memory shared as";
  for (int host : host_of) hosts += text(" ", host);
  Communicator::Options options;
  options.terms = {text(user, ", ", hosts), {user, hosts}};
  options.host_of = host_of;
  options.connect = network();
  options.patience.timeout = timeout;
  options.patience.stay_awake = std::chrono::milliseconds(10);
  options.opening = opening;
  const auto channel = std::make_shared<Channel>(control_for(job), options.patience);
  return std::make_shared<Group>(channel, options);
}

int64_t keep_group(std::shared_ptr<Group> group) {
  std::lock_guard lock(kept().mutex);
  kept().groups[++kept().last_handle] = std::move(group);
  return kept().last_handle;
}

void drop_group(int64_t handle) {
  if (is_forked_child()) return;
  std::unique_lock lock(kept().mutex);
  const auto closing = kept().groups.extract(handle);
  lock.unlock();
}

std::shared_ptr<Group> find_group(int64_t handle) {
  refuse_in_forked_child();
  std::lock_guard lock(kept().mutex);
  if (const auto found = kept().groups.find(handle); found != kept().groups.end()) {
    return found->second;
  }
  throw CommunicationError(
      "the startup program has not run in this scope since the first static collective was added. "
      "Build the program first, and then run its startup program on every rank.");
}

TransportFactory& network() {
  static TransportFactory connect;
  return connect;
}

}  // namespace pdc
