#pragma once

#include <memory>
#include <vector>

#include "core/collectives/pieces.h"
#include "core/collectives/routes.h"
#include "core/control/channel.h"
#include "core/transport/transport.h"

namespace pdc {

// Collectives among one rank of each host. Each sends and receives 2(n-1)/n of the data, the least
// possible, with several rounds under way so that the link never idles.
class NetGroup {
 public:
  using Transfers = std::vector<std::unique_ptr<Transport::Transfer>>;

  // `round_bytes` is how much of the buffer one round covers.
  NetGroup(Channel& channel, std::vector<int> ranks, std::unique_ptr<Transport> transport,
           size_t round_bytes);

  void run(const Call& call, const Buffer& buffer, const Merge& merge);
  void exchange(const Call& call, const Routes& routes);
  // An exchange in three steps. Those of one collective are numbered from 0.
  void expect(const Call& call, const Routes& routes, size_t number, Transfers& posted);
  void send(const Routes& routes, size_t number, Transfers& posted);
  void complete(Transfers& posted);
  void abort() { transport_->abort(); }

 private:
  enum class Use { kContribution, kStaging };
  struct Opening {
    Announcement announcement;
    double weight;
  };

  template <typename Body>
  void guarded(Body body);
  template <typename Body>
  void announced(const Call& call, Body body);
  void post_receives(const Routes& routes, Range range, size_t round, Transfers& posted);
  void post_sends(const Routes& routes, Range range, size_t round, Transfers& posted);
  void announce(const Call& call);
  void compare_calls(Weighing* weighing = nullptr);
  uint64_t tag(size_t round, bool is_result) const;
  void merge_in_pieces(const Buffer& buffer, const Merge& merge);
  void merge_in_pair(const Buffer& buffer, const Merge& merge);
  void await(Transfers& transfers);
  char* box(size_t round, int member, Use use) const;

  Channel& channel_;
  const std::vector<int> ranks_;
  const int size_;
  const int me_;
  const size_t box_bytes_;
  const std::unique_ptr<char[]> boxes_;
  const std::unique_ptr<Transport> transport_;
  std::vector<Opening> calls_;  // what each member is doing
  uint64_t collectives_ = 0;
  uint64_t call_hash_ = 0;
  Transfers announcements_;
  Reduction reduction_{};
};

}  // namespace pdc
