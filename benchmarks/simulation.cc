// The real allreduce on a simulated network, with sizes only.
#include "../tests/core/simulated_network.h"

using namespace pdc;

// In seconds of the network's clock.
extern "C" double simulate(int hosts, size_t bytes, double latency, double bytes_a_second) {
  // So all hosts can have the same memory, which stays zeros.
  std::vector<float> values(bytes / sizeof(float));
  return SimulatedNetwork(hosts, latency, bytes_a_second).run([&](Hierarchy& ranks) {
    ranks.run({Call::Kind::kAllReduce, DType::kFloat32}, Buffer(values.data(), bytes));
  });
}
