#include "core/collectives/gather.h"

#include <numeric>

#include "core/base/error.h"

namespace pdc {

void share_parts(HostGroup& host, Call call, const std::vector<Buffer>& parts,
                 const std::vector<Tensor>& memory) {
  const auto owner = std::make_shared<std::vector<Tensor>>(memory);
  std::vector<Team::Ticket> tickets;
  call.kind = Call::Kind::kAllGather;
  call.dtype = DType::kByte;
  for (call.root = 0; call.root < host.replicas(); ++call.root) {
    tickets.push_back(host.start(call, parts[call.root], owner, Team::Waiting::kSoon));
  }
  for (const Team::Ticket ticket : tickets) host.wait(ticket);
}

void SparseRows::add(const Tensors& tensors, double factor) {
  added_.resize(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& own = tensors[i];
    added_[i].dtype = own.dtype;
    std::vector<char>& bytes = added_[i].bytes;
    bytes.insert(bytes.end(), own.data, own.data + own.bytes);
    if (own.dtype == DType::kByte) continue;
    pdc::scale(own.dtype, bytes.data() + bytes.size() - own.bytes, own.count(), factor);
  }
}

Tensors SparseRows::gather(HostGroup& host, Call call, double scale, double weight) {
  const size_t replicas = host.replicas();
  // The weights follow them.
  std::vector<double> lengths((added_.size() + 1) * replicas);
  for (size_t i = 0; i <= added_.size(); ++i) {
    lengths[i * replicas + host.replica()] = i < added_.size() ? added_[i].bytes.size() : weight;
  }
  call.op = Op::kSum;
  call.dtype = DType::kFloat64;
  host.run(call, Buffer(lengths.data(), lengths.size() * sizeof(double)));
  weighing_.settle({lengths.end() - replicas, lengths.end()});
  scale *= weighing_.factor_of(host.replica());

  Tensors all;
  std::vector<Buffer> parts(replicas);
  for (size_t i = 0; i < added_.size(); ++i) {
    const auto& [dtype, bytes] = added_[i];
    const double* length = &lengths[i * replicas];
    all.push_back(new_tensor(std::accumulate(length, length + replicas, 0.0), dtype));
    char* part = all.back().data;
    for (int replica = 0; replica < host.replicas(); ++replica) {
      if (replica == host.replica()) {
        std::copy(bytes.begin(), bytes.end(), part);
        if (dtype != DType::kByte) pdc::scale(dtype, part, bytes.size() / size_of(dtype), scale);
      }
      parts[replica].append(part, length[replica]);
      part += static_cast<size_t>(length[replica]);
    }
  }
  discard();
  share_parts(host, call, parts, all);
  return all;
}

}  // namespace pdc
