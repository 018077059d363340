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

void SparseRows::add(const std::vector<Tensor>& tensors) {
  added_.resize(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    added_[i].dtype = tensors[i].dtype;
    added_[i].bytes.insert(added_[i].bytes.end(), tensors[i].data,
                           tensors[i].data + tensors[i].bytes);
  }
}

std::vector<Tensor> SparseRows::gather(HostGroup& host, Call call, double scale) {
  const size_t replicas = host.replicas();
  std::vector<double> lengths(added_.size() * replicas);
  for (size_t i = 0; i < added_.size(); ++i) {
    lengths[i * replicas + host.replica()] = added_[i].bytes.size();
  }
  call.op = Op::kSum;
  call.dtype = DType::kFloat64;
  host.run(call, Buffer(lengths.data(), lengths.size() * sizeof(double)));

  std::vector<Tensor> all;
  std::vector<Buffer> parts(replicas);
  for (size_t i = 0; i < added_.size(); ++i) {
    const double* length = &lengths[i * replicas];
    all.push_back(new_tensor(std::accumulate(length, length + replicas, 0.0), added_[i].dtype));
    char* part = all.back().data;
    for (int replica = 0; replica < host.replicas(); ++replica) {
      if (replica == host.replica())
        std::copy(added_[i].bytes.begin(), added_[i].bytes.end(), part);
      parts[replica].append(part, length[replica]);
      part += static_cast<size_t>(length[replica]);
    }
  }
  discard();
  share_parts(host, call, parts, all);
  for (const Tensor& tensor : all) {
    if (tensor.dtype == DType::kByte) continue;
    reduce({tensor.dtype, scale, {tensor.data}, {tensor.data}}, tensor.count());
  }
  return all;
}

}  // namespace pdc
