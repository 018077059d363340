#pragma once

#include "core/collectives/hierarchy.h"

namespace pdc {

// The ranks between which the packed bytes of one collective travel: all ranks of the only host,
// or the first rank of each of several.
class Members {
 public:
  struct Exchange {
    Routes routes;
    size_t number;
    Transfers transfers;
  };

  Members(Hierarchy& ranks, const Call& call) : ranks_(ranks), call_(call) {}

  // Every rank calls this last. It gives a member's result to the rest of its host.
  void share_inside_host(const Buffer& values);
  // Whether this rank is a member, and so makes the other calls.
  bool include_me() const { return !ranks_.spans_hosts() || ranks_.net_; }

  int size() const { return ranks_.spans_hosts() ? ranks_.hosts_.size() : ranks_.size(); }
  int me() const { return ranks_.spans_hosts() ? ranks_.host_ : ranks_.rank(); }
  // The part of all ranks that a member speaks for.
  double weight(int member) const;

  // The three steps of an exchange, of which many may be under way. All members take the same
  // steps in the same order. None sends to itself. Those of a pipeline always overlap.
  Exchange expect(Routes routes, bool is_pipelined = false);
  void send(Exchange& exchange);
  void await(Exchange& exchange);
  // In place of those: the sum over members, which is the simplest way to share packed values.
  void add_up(std::vector<float>& values);

 private:
  Hierarchy& ranks_;
  const Call call_;
  size_t exchanges_ = 0;
  bool are_whole_ = true;  // send() does all of an exchange
};

}  // namespace pdc
