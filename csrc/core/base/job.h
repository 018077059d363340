#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/base/key.h"

namespace pdc {

// Who takes part in a job, and which of them this process is.
struct Job {
  int rank = 0;
  std::vector<std::string> endpoints;  // "address:port", an IPv6 address in brackets
  // Tells apart jobs that have the same endpoints. It begins with kFoundOut if the user did not
  // give it to the ranks themselves. Some may then have failed to find it out, and have none.
  std::string id;
  Key key = {};  // control_for() fills it in

  static constexpr std::string_view kFoundOut = "--job_id=";

  int size() const { return static_cast<int>(endpoints.size()); }

  std::string address(int of) const {
    const std::string host = endpoints[of].substr(0, endpoints[of].rfind(':'));
    return host.front() == '[' ? host.substr(1, host.size() - 2) : host;
  }
  std::string port(int of) const { return endpoints[of].substr(endpoints[of].rfind(':') + 1); }

  // How messages refer to a rank.
  std::string name(int of) const {
    return "rank " + std::to_string(of) + " (" + endpoints[of] + ")";
  }

  // Tells apart the jobs of one process.
  std::string identity() const {
    std::string all = id;
    for (const auto& endpoint : endpoints) (all += ',') += endpoint;
    return all;
  }
};

}  // namespace pdc
