#include "fabric/endpoint.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>

#include <cstdlib>
#include <cstring>

#include "core/base/error.h"
#include "core/control/listeners.h"

namespace pdc::fabric {
namespace {

constexpr const char* kTcp = "tcp;ofi_rxm";
// The best first. Others may listen on every interface. FI_PROVIDER narrows the choice.
constexpr const char* kProviders[] = {"efa", "verbs;ofi_rxm", kTcp};

Owned<fi_info> find(const char* provider, const std::string& address) {
  const Owned<fi_info> hints(fi_allocinfo());
  hints->caps = FI_TAGGED;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->threading = FI_THREAD_SAFE;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  hints->fabric_attr->prov_name = strdup(provider);
  const bool has_ip = std::string_view(provider) != "efa";
  fi_info* found = nullptr;
  fi_getinfo(FI_VERSION(1, 9), has_ip ? address.c_str() : nullptr, nullptr, has_ip ? FI_SOURCE : 0,
             hints.get(), &found);
  return Owned<fi_info>(found);
}

template <typename Object, typename Open, typename... Arguments>
int open(Owned<Object>& owned, Open function, Arguments... arguments) {
  Object* opened = nullptr;
  const int result = function(arguments..., &opened, nullptr);
  if (result == 0) owned.reset(opened);
  return result;
}

}  // namespace

void check(long result, const char* action) {
  if (result < 0)
    throw std::runtime_error(text("libfabric could not ", action, " (", fi_strerror(-result), ")"));
}

Endpoint::Endpoint(const std::string& address, int members) {
  // rxm sizes its queues by this, which it reads once. Under verbs an overrun would be fatal.
  if (members > 256) setenv("FI_UNIVERSE_SIZE", std::to_string(members).c_str(), 0);
  for (const char* provider : kProviders) {
    if (!info) info = find(provider, address);
  }
  if (!info) {
    throw CommunicationError(text("libfabric has no provider of efa, verbs or tcp for ", address,
                                  ". Unset FI_PROVIDER, or check with `fi_info`."));
  }
  // Longer messages would wait for a request, which TCP delivers behind the peer's own data. That
  // halves the bandwidth. Under verbs this limit must be the buffers' size.
  if (provider() == kTcp) setenv("FI_OFI_RXM_EAGER_LIMIT", "2097152", 0);
  check(open(fabric, fi_fabric, info->fabric_attr), "open its fabric");
  check(open(domain, fi_domain, fabric.get(), info.get()), "open a domain");
  fi_cq_attr of_queue{};
  of_queue.format = FI_CQ_FORMAT_CONTEXT;
  of_queue.wait_obj = FI_WAIT_UNSPEC;
  if (open(queue, fi_cq_open, domain.get(), &of_queue) != 0) {  // as under efa
    can_sleep = false;
    of_queue.wait_obj = FI_WAIT_NONE;
    check(open(queue, fi_cq_open, domain.get(), &of_queue), "open a completion queue");
  }
  fi_av_attr of_addresses{};
  check(open(addresses, fi_av_open, domain.get(), &of_addresses), "open an address vector");
  check(open(endpoint, fi_endpoint, domain.get(), info.get()), "open an endpoint");
  check(fi_ep_bind(endpoint.get(), &queue->fid, FI_TRANSMIT | FI_RECV), "bind its queue");
  check(fi_ep_bind(endpoint.get(), &addresses->fid, 0), "bind its address vector");
  check(fi_enable(endpoint.get()), "enable an endpoint");
}

std::string Endpoint::terms() const {
  std::string terms = "the provider " + provider();
  for (const char* variable : {"FI_OFI_RXM_EAGER_LIMIT", "FI_OFI_RXM_BUFFER_SIZE"}) {
    if (const char* value = getenv(variable)) terms += text(", ", variable, "=", value);
  }
  return terms;
}

std::string Endpoint::name() const {
  std::string name(FI_NAME_MAX, 0);
  size_t length = name.size();
  check(fi_getname(&endpoint->fid, name.data(), &length), "name an endpoint");
  return name.substr(0, length);
}

fi_addr_t Endpoint::insert(const std::string& name) {
  fi_addr_t address = FI_ADDR_NOTAVAIL;
  const int count = fi_av_insert(addresses.get(), name.data(), 1, &address, 0, nullptr);
  check(count == 0 ? -FI_EADDRNOTAVAIL : count, "take a peer's address");
  return address;
}

void Endpoint::stop_listening() {
  if (provider() != kTcp) return;
  const int listener = ListenerSearch().find(SocketAddress::from_bytes(name()));
  if (listener < 0) {
    throw CommunicationError(
        "this libfabric's tcp provider does not listen as we expect. Use backend=\"auto\".");
  }
  deafen(listener);
}

Owned<fid_mr> Endpoint::register_memory(const void* data, size_t bytes, uint64_t access) {
  Owned<fid_mr> region;
  if (info->domain_attr->mr_mode & FI_MR_LOCAL) {
    check(open(region, fi_mr_reg, domain.get(), data, bytes, access, 0, ++registrations, 0),
          "register memory; see `ulimit -l`");
  }
  return region;
}

}  // namespace pdc::fabric

// For the doctor: the providers that serve that address, with a comma after each.
extern "C" const char* pdc_fabric_providers(const char* address) {
  static std::string all;
  all.clear();
  for (const char* provider : pdc::fabric::kProviders) {
    if (pdc::fabric::find(provider, address)) (all += provider) += ',';
  }
  return all.c_str();
}
