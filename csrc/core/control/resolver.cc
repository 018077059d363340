#include "core/control/resolver.h"

#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "core/base/clock.h"
#include "core/base/error.h"
#include "core/control/address.h"

namespace pdc {

struct Resolver::Names {
  static constexpr std::chrono::seconds kFreshFor{1};
  static constexpr int kMaxComplaints = 4;

  struct Name {
    std::vector<std::string> addresses;
    Clock::time_point stale_from = Clock::time_point::min();
    bool has_failed = false;
  };

  void look_up_all() {
    std::unique_lock lock(mutex);
    for (; !wanted.empty(); wanted.pop_front()) {
      const std::string host = wanted.front();
      lock.unlock();
      std::vector<std::string> found;
      std::string failure;
      try {
        found = look_up(host);
      } catch (const CommunicationError& error) {
        failure = error.what();
      }
      lock.lock();
      Name& name = known[host];
      name.stale_from = Clock::now() + kFreshFor;
      if (failure.empty()) {
        name.addresses = std::move(found);
      } else if (!std::exchange(name.has_failed, true) && complaints++ < kMaxComplaints) {
        log(failure +
            ". Still trying, in case that host starts late. If not, check the endpoints.");
      }
    }
  }

  std::mutex mutex;
  std::map<std::string, Name> known;
  std::deque<std::string> wanted;  // a thread runs while there are any
  int complaints = 0;
};

Resolver::Resolver() : names_(std::make_shared<Names>()) {}

std::vector<std::string> Resolver::addresses_of(const std::string& host) {
  if (is_address(host)) return {host};
  std::lock_guard lock(names_->mutex);
  Names::Name& name = names_->known[host];
  if (Clock::now() >= name.stale_from) {
    name.stale_from = Clock::time_point::max();
    if (names_->wanted.empty()) std::thread([names = names_] { names->look_up_all(); }).detach();
    names_->wanted.push_back(host);
  }
  return name.addresses;
}

}  // namespace pdc
