#include "core/control/own_address.h"

#include <algorithm>
#include <thread>

#include "core/control/address.h"

namespace pdc {
namespace {

char family_of(const std::string& address) { return is_ipv6(address) ? '6' : '4'; }

// The first member's best that all have.
char agree_on_family(Channel& channel, const std::vector<int>& ranks, std::string families) {
  if (channel.job().rank != ranks[0]) {
    channel.post(ranks[0], Channel::kAddress, families);
    return channel.take(ranks[0], Channel::kAddress)[0];
  }
  for (size_t i = 1; i < ranks.size(); ++i) {
    const size_t shared = families.find_first_of(channel.take(ranks[i], Channel::kAddress));
    if (shared != std::string::npos) families.erase(0, shared);
  }
  for (size_t i = 1; i < ranks.size(); ++i) {
    channel.post(ranks[i], Channel::kAddress, families.substr(0, 1));
  }
  return families[0];
}

}  // namespace

std::vector<std::string> await_own_addresses(Channel& channel) {
  for (;; channel.check()) {
    if (auto own = channel.own_addresses(); !own.empty()) return own;
    std::this_thread::sleep_for(kTick);
  }
}

std::string choose_own_address(Channel& channel, const std::vector<int>& ranks) {
  const Job& job = channel.job();
  const auto has_name = [&](int rank) { return !is_address(job.address(rank)); };
  if (std::none_of(ranks.begin(), ranks.end(), has_name)) return job.address(job.rank);

  const std::vector<std::string> own = await_own_addresses(channel);
  std::string families;
  for (const std::string& address : own) {
    if (is_loopback(address) == is_loopback(own[0])) families += family_of(address);
  }
  const size_t chosen = families.find(agree_on_family(channel, ranks, families));
  return own[chosen == std::string::npos ? 0 : chosen];
}

}  // namespace pdc
