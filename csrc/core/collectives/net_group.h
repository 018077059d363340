#pragma once

#include <memory>
#include <vector>

#include "core/collectives/pieces.h"
#include "core/collectives/transport.h"
#include "core/control/channel.h"

namespace pdc {

// Collectives among one rank of each host. Each sends and receives 2(n-1)/n of the data, the least
// possible, with several rounds under way so that the link never idles.
class NetGroup {
 public:
  // `round_bytes` is how much of the buffer one round covers.
  NetGroup(Channel& channel, std::vector<int> ranks, std::unique_ptr<Transport> transport,
           size_t round_bytes);

  void run(const Call& call, const Buffer& buffer, const Merge& merge);
  void abort() { transport_->abort(); }

 private:
  using Transfers = std::vector<std::unique_ptr<Transport::Transfer>>;
  enum class Use { kContribution, kStaging };

  void compare_calls(const Call& call);
  void exchange(const Buffer& buffer, const Merge& merge);
  void await(Transfers& transfers);
  char* box(size_t round, int member, Use use) const;

  Channel& channel_;
  const std::vector<int> ranks_;
  const int size_;
  const int me_;
  const size_t box_bytes_;
  const std::unique_ptr<char[]> boxes_;
  const std::unique_ptr<Transport> transport_;
  uint64_t next_tag_ = 0;
};

}  // namespace pdc
