#include "core/process_group/operations.h"

#include "core/base/error.h"
#include "core/codecs/onebit_mean.h"

namespace pdc {
namespace {

float* floats(Span span) { return reinterpret_cast<float*>(span.data); }

void all_to_all(Hierarchy& ranks, const Call& call, Span in, Span out) {
  Routes routes(ranks.size(), in.bytes / ranks.size());
  for (int rank = 0; rank < ranks.size(); ++rank) {
    routes.to[rank] = in.part(rank, ranks.size());
    routes.from[rank] = out.part(rank, ranks.size());
  }
  ranks.exchange(call, routes);
}

void gather(Hierarchy& ranks, const Call& call, Span own, Span all) {
  Routes routes(ranks.size(), own.bytes);
  routes.to[call.root] = own;
  for (int rank = 0; ranks.rank() == call.root && rank < ranks.size(); ++rank) {
    routes.from[rank] = all.part(rank, ranks.size());
  }
  ranks.exchange(call, routes);
}

void scatter(Hierarchy& ranks, const Call& call, Span all, Span own) {
  Routes routes(ranks.size(), own.bytes);
  routes.from[call.root] = own;
  for (int rank = 0; ranks.rank() == call.root && rank < ranks.size(); ++rank) {
    routes.to[rank] = all.part(rank, ranks.size());
  }
  ranks.exchange(call, routes);
}

// Throws unless every rank expects what it is sent. Returns the largest count of any rank.
size_t agree_on_counts(Hierarchy& ranks, const Operation& operation) {
  struct Offer {
    uint64_t count, largest;
  };
  const std::vector<size_t>& counts = operation.send_counts;
  size_t largest = *std::max_element(counts.begin(), counts.end());
  std::vector<Offer> own, theirs(counts.size());
  for (size_t count : counts) own.push_back({count, largest});
  const auto span = [](std::vector<Offer>& offers) {
    return Span{reinterpret_cast<char*>(offers.data()), offers.size() * sizeof(Offer)};
  };
  all_to_all(ranks, operation.call, span(own), span(theirs));
  for (int rank = 0; rank < ranks.size(); ++rank) {
    largest = std::max(largest, theirs[rank].largest);
    if (theirs[rank].count == operation.receive_counts[rank]) continue;
    throw CommunicationError(text(
        "in all_to_all, rank ", rank, " sends ", theirs[rank].count, " values to rank ",
        ranks.rank(), ", which expects ", operation.receive_counts[rank],
        ". Make recv_counts match the other ranks' send_counts, and give rows the same shape."));
  }
  // So that no rank returns if another has thrown.
  ranks.barrier(operation.call);
  return largest;
}

void uneven_all_to_all(Hierarchy& ranks, const Operation& operation) {
  const size_t element = size_of(operation.call.dtype);
  Routes routes(ranks.size(), element * agree_on_counts(ranks, operation));
  char *in = operation.in.data, *out = operation.out.data;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    routes.to[rank] = {in, element * operation.send_counts[rank]};
    routes.from[rank] = {out, element * operation.receive_counts[rank]};
    in += routes.to[rank].bytes;
    out += routes.from[rank].bytes;
  }
  ranks.exchange(operation.call, routes);
}

}  // namespace

void Operation::operator()(Hierarchy& ranks) const {
  switch (call.kind) {
    case Call::Kind::kReduce:
      return ranks.reduce(call, out);
    case Call::Kind::kAllGather:
      return ranks.all_gather(call, in, out);
    case Call::Kind::kReduceScatter:
      return ranks.reduce_scatter(call, in, out);
    case Call::Kind::kGather:
      return gather(ranks, call, in, out);
    case Call::Kind::kScatter:
      return scatter(ranks, call, in, out);
    case Call::Kind::kAllToAll:
      return all_to_all(ranks, call, in, out);
    case Call::Kind::kUnevenAllToAll:
      return uneven_all_to_all(ranks, *this);
    case Call::Kind::kCompressedAllReduce:
      return onebit_mean(ranks, call, floats(out), floats(in), floats(server_error));
    default:
      return ranks.run(call, Buffer(out.data, out.bytes));
  }
}

}  // namespace pdc
