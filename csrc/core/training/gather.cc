#include "core/training/gather.h"

#include <numeric>

#include "core/base/error.h"

namespace pdc {
namespace {

// Fills each replica's part from that replica.
void share_parts(Seat& seat, Call call, const std::vector<Buffer>& parts,
                 const std::vector<Tensor>& memory) {
  const auto owner = std::make_shared<std::vector<Tensor>>(memory);
  std::vector<Team::Ticket> tickets;
  call.kind = Call::Kind::kAllGather;
  call.dtype = DType::kByte;
  for (call.root = 0; call.root < seat.replicas(); ++call.root) {
    tickets.push_back(seat.start(call, parts[call.root], owner, Team::Waiting::kSoon));
  }
  for (const Team::Ticket ticket : tickets) seat.wait(ticket);
}

// So that tensors of different dtypes can lie end to end.
size_t padded(size_t bytes) { return (bytes + 7) / 8 * 8; }

}  // namespace

void GradientTurns::gather(Seat& seat, Call call, const std::vector<Tensor>& gradients) {
  size_t total = 0;
  for (const Tensor& gradient : gradients) total += padded(gradient.bytes);
  by_replica_.resize(seat.replicas());
  std::vector<Buffer> parts;
  for (Tensor& copy : by_replica_) {
    if (copy.bytes != total) copy = new_tensor(total, DType::kByte);
    parts.emplace_back(copy.data, total);
  }
  char* own = by_replica_[seat.replica()].data;
  for (const Tensor& gradient : gradients) {
    std::fill(std::copy_n(gradient.data, gradient.bytes, own), own + padded(gradient.bytes), 0);
    own += padded(gradient.bytes);
  }
  share_parts(seat, call, parts, by_replica_);
}

void GradientTurns::take(size_t turn, const std::vector<Tensor>& gradients) const {
  size_t offset = 0;
  for (const Tensor& gradient : gradients) {
    if (offset + gradient.bytes > by_replica_.at(0).bytes) {
      throw CommunicationError("an op has made a gradient larger than its parameter.");
    }
    Reduction reduction{gradient.dtype, 1.0 / by_replica_.size(), {}, {gradient.data}};
    for (size_t replica = 0; replica < by_replica_.size(); ++replica) {
      if (turn != replica && turn != by_replica_.size()) continue;
      reduction.inputs.push_back(by_replica_[replica].data + offset);
    }
    reduce(reduction, gradient.count());
    offset += padded(gradient.bytes);
  }
}

void SparseRows::add(const std::vector<Tensor>& tensors) {
  added_.resize(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    added_[i].dtype = tensors[i].dtype;
    added_[i].bytes.insert(added_[i].bytes.end(), tensors[i].data,
                           tensors[i].data + tensors[i].bytes);
  }
}

std::vector<Tensor> SparseRows::gather(Seat& seat, Call call, double scale) {
  const size_t replicas = seat.replicas();
  std::vector<double> lengths(added_.size() * replicas);
  for (size_t i = 0; i < added_.size(); ++i) {
    lengths[i * replicas + seat.replica()] = added_[i].bytes.size();
  }
  call.op = Op::kSum;
  call.dtype = DType::kFloat64;
  seat.run(call, Buffer(lengths.data(), lengths.size() * sizeof(double)));

  std::vector<Tensor> all;
  std::vector<Buffer> parts(replicas);
  for (size_t i = 0; i < added_.size(); ++i) {
    const double* length = &lengths[i * replicas];
    all.push_back(new_tensor(std::accumulate(length, length + replicas, 0.0), added_[i].dtype));
    char* part = all.back().data;
    for (int replica = 0; replica < seat.replicas(); ++replica) {
      if (replica == seat.replica())
        std::copy(added_[i].bytes.begin(), added_[i].bytes.end(), part);
      parts[replica].append(part, length[replica]);
      part += static_cast<size_t>(length[replica]);
    }
    added_[i].bytes.clear();
  }
  share_parts(seat, call, parts, all);
  for (const Tensor& tensor : all) {
    if (tensor.dtype == DType::kByte) continue;
    reduce({tensor.dtype, scale, {tensor.data}, {tensor.data}}, tensor.count());
  }
  return all;
}

}  // namespace pdc
