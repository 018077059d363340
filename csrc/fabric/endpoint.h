#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <memory>
#include <string>

namespace pdc::fabric {

struct Close {
  template <typename Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
  void operator()(fi_info* info) const { fi_freeinfo(info); }
};
template <typename Object>
using Owned = std::unique_ptr<Object, Close>;

// Throws std::runtime_error with the symptom if the result is an error.
void check(long result, const char* action);

// A tagged, reliable endpoint of the fastest provider that this host has, with one queue.
struct Endpoint {
  // A provider with IP addresses listens only on this one.
  Endpoint(const std::string& address, int members);

  std::string provider() const { return info->fabric_attr->prov_name; }
  // What must be the same at both ends, or they never connect.
  std::string terms() const;
  std::string name() const;
  fi_addr_t insert(const std::string& name);
  // Once all peers are connected. Only the tcp provider has a way to refuse further callers.
  void stop_listening();
  // Null unless the provider wants it.
  Owned<fid_mr> register_memory(const void* data, size_t bytes, uint64_t access);

  // They are closed from the last.
  Owned<fi_info> info;
  Owned<fid_fabric> fabric;
  Owned<fid_domain> domain;
  Owned<fid_cq> queue;
  Owned<fid_av> addresses;
  Owned<fid_ep> endpoint;
  bool can_sleep = true;  // on the queue
  uint64_t registrations = 0;
};

}  // namespace pdc::fabric
