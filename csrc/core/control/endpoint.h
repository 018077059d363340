#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/base/fd.h"
#include "core/base/job.h"
#include "core/control/resolver.h"

namespace pdc {

// This rank's endpoint: the local addresses that it stands for, each with a listening socket.
//
// Those are all that its name has on this machine. A host may know its own name only as loopback,
// as on Debian; then they include those of the interface that leads to the other hosts.
//
// Outside elastic jobs rank 0 does not listen, because launchers give its port to Paddle's own
// store as well. It holds a lock in the port's place, so that no second process becomes that rank.
class Endpoint {
 public:
  // Throws if the endpoint is not this machine's, or is taken. The arguments must outlive it.
  Endpoint(const Job& job, Resolver& resolver, bool is_elastic = false);

  // Whether update() has no more names to wait for.
  bool is_settled() const { return is_resolved_ && other_hosts_.empty(); }
  void update();
  std::vector<int> listeners() const;

  // Its addresses, the best for other hosts first; none while that is unknown. `proven` has those
  // over which other hosts are connected.
  std::vector<std::string> addresses(const std::set<std::string>& proven) const;

 private:
  void hold_named(const std::vector<std::string>& addresses);
  // Returns false if it is no address of this machine.
  bool hold(const std::string& address);
  // Returns whether there is a route to the host.
  bool note_routes_to(const std::string& host);
  bool has_only_loopback() const;
  [[noreturn]] void refuse(const std::string& cause) const;

  const Job& job_;
  Resolver& resolver_;
  const bool listens_;
  std::map<std::string, Fd> held_;  // by address
  bool is_resolved_ = false;
  bool is_named_as_loopback_ = false;
  bool has_complained_ = false;
  std::set<std::string> other_hosts_;  // to which the route is not yet known
  std::set<std::string> sources_;      // of those routes
};

// Throws unless this process may open so many sockets for each rank, and some for strangers.
void check_file_limit(const Job& job, int sockets_a_rank);

}  // namespace pdc
