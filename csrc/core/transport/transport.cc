#include "core/transport/transport.h"

namespace pdc {

Table<TransportFactory>& transports() {
  static Table<TransportFactory> all("transport");
  return all;
}

TransportFactory transport_named(const std::string& name) {
  return [name](const TransportSetup& setup) { return transports().at(name)(setup); };
}

}  // namespace pdc
