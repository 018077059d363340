#include "core/collectives/members.h"

namespace pdc {

void Members::share_inside_host(const Buffer& values) {
  if (ranks_.spans_hosts()) ranks_.share_from_first(call_, values);
}

double Members::weight(int member) const {
  return (ranks_.spans_hosts() ? ranks_.hosts_[member].size() : 1.0) / ranks_.size();
}

Members::Exchange Members::expect(Routes routes, bool is_pipelined) {
  Exchange exchange{std::move(routes), exchanges_++, {}};
  if (exchange.number == 0 && ranks_.spans_hosts())
    are_whole_ = !is_pipelined && ranks_.net_->is_small(exchange.routes);
  if (!are_whole_) {
    ranks_.net_->expect(call_, exchange.routes, exchange.number, exchange.transfers);
  }
  return exchange;
}

void Members::send(Exchange& exchange) {
  if (!ranks_.spans_hosts()) return ranks_.exchange(call_, exchange.routes);
  if (are_whole_) return ranks_.net_->exchange(call_, exchange.routes);
  ranks_.net_->send(exchange.routes, exchange.number, exchange.transfers);
}

void Members::await(Exchange& exchange) {
  if (!are_whole_) ranks_.net_->complete(exchange.transfers);
}

void Members::add_up(std::vector<float>& values) {
  const Buffer buffer(values.data(), values.size() * sizeof(float));
  if (ranks_.spans_hosts()) return ranks_.net_->run(call_, buffer, Merge{DType::kFloat32});
  if (ranks_.shm_) ranks_.shm_->run(call_, buffer, Merge{DType::kFloat32});
}

}  // namespace pdc
