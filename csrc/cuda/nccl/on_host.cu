#include "cuda/kernels/pack.h"
#include "cuda/nccl/comm_stream.h"

namespace pdc::gpu {
namespace {

// Up to this, tensors are packed and come in one copy.
constexpr size_t kPackedBytes = 1 << 20;

}  // namespace

void CommStream::on_host(const Tensors& tensors, const Device::Work& work) {
  std::vector<size_t> staged, offsets{0};
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].device == Tensor::kHost) continue;
    staged.push_back(i);
    offsets.push_back(offsets.back() +
                      divide_up(tensors[i].bytes, sizeof(double)) * sizeof(double));
  }
  if (staged.empty()) return (void)work(tensors);

  finish();
  const cudaStream_t stream = stream_;
  const Tensor all = new_tensor(offsets.back(), DType::kByte);
  char* const packed = all.bytes <= kPackedBytes ? staging_.take(stream, kPackedBytes) : nullptr;
  std::vector<Tensor> host = tensors;
  std::vector<Move> moves;
  for (size_t i = 0; i < staged.size(); ++i) {
    const Tensor& tensor = tensors[staged[i]];
    host[staged[i]] = {all.data + offsets[i], tensor.bytes, tensor.dtype, all.owner};
    packed ? moves.push_back({tensor.data, packed + offsets[i], tensor.bytes})
           : carry(stream, tensor.data, all.data + offsets[i], tensor.bytes);
  }
  copy(stream, moves);
  if (packed) carry(stream, packed, all.data, all.bytes);
  synchronize(stream);

  if (!work(host)) return;
  for (const size_t i : staged) carry(stream, host[i].data, tensors[i].data, tensors[i].bytes);
  synchronize(stream);
}

}  // namespace pdc::gpu
