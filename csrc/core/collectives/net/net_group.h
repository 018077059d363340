#pragma once

#include "core/collectives/net/riders.h"

namespace pdc {

// Collectives among one rank of each host. Small ones take a logarithmic number of messages. In
// large ones each sends the least possible, with several rounds under way so that the link never
// idles. Those are in pipelines.cc.
class NetGroup {
 public:
  // All members make it together.
  NetGroup(std::shared_ptr<Channel> channel, std::vector<int> ranks, TransportFactory connect,
           Channel::Topic topic, Ways ways);

  void run(const Call& call, const Buffer& buffer, const Merge& merge);
  void exchange(const Call& call, const Routes& routes);
  // Whether that rides in the opening. Otherwise it can be done in three steps instead. Those of
  // one collective are numbered from 0.
  bool is_small(const Routes& routes) const { return way_for(routes).rides(); }
  void expect(const Call& call, const Routes& routes, size_t number, Transfers& posted);
  void send(const Routes& routes, size_t number, Transfers& posted);
  void complete(Transfers& posted);
  void abort() { wires_.abort(); }

 private:
  template <typename Body>
  void guarded(Body body);
  Way way_for(const Routes& routes) const;
  // The first message goes out before any data, and opening_.finish() comes before the first wait.
  void open(const Call& call, Way::Name way, double weight = 1);
  void post_receives(const Routes& routes, Range range, size_t round, Transfers& posted);
  void post_sends(const Routes& routes, Range range, size_t round, Transfers& posted);
  uint64_t tag(size_t round, bool is_result) const { return opening_.tag(2 * round + is_result); }
  char* boxes(size_t bytes);

  void merge_in_pair(const Buffer& buffer, const Merge& merge);
  void merge_in_pieces(const Buffer& buffer, const Merge& merge);
  void merge_by_halving(const Buffer& buffer, const Merge& merge);
  void pass_down(const Buffer& buffer, int root, Way::Name way);
  // `boxes` holds the others' data for the piece, by member.
  void add_piece(HostSum& sum, const Buffer& buffer, Range piece, const std::vector<char*>& boxes);

  // Before the transport: it may write into them until it is gone.
  std::unique_ptr<char[]> boxes_;
  size_t boxes_bytes_ = 0;
  Wires wires_;
  const int size_, me_;
  const Ways ways_;
  Opening opening_;
  Riders riders_;
};

}  // namespace pdc
