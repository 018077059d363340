#include "core/replica/replica.h"

namespace pdc {
namespace {

// Adds zeros to the end, and returns where they are.
char* extend(Tensor& tensor, size_t bytes) {
  const Tensor shorter = std::exchange(tensor, new_tensor(tensor.bytes + bytes, tensor.dtype));
  char* added = std::copy_n(shorter.data, shorter.bytes, tensor.data);
  std::fill_n(added, bytes, 0);
  return added;
}

}  // namespace

Table<std::function<std::unique_ptr<Algorithm>(Replica&, const Spec&)>>& algorithms() {
  static std::decay_t<decltype(algorithms())> all("algorithm");
  return all;
}

Algorithm::Algorithm(Replica& replica, const Spec& spec)
    : host_(replica.host()),
      device_(replica.device()),
      group_(device_.group()),
      steps_(replica.steps()),
      drift_(replica.drift()),
      join_(replica.join()),
      rounds_(replica.rounds()) {
  if (const Spec& packing = spec["packing"]; !packing.is_none()) {
    codecs_.buckets = CodecSetup::all_in(packing["setup"]);
    codecs_.warmup_steps = packing["setup"]["warmup_steps"].whole();
  }
  serve("broadcast", &Algorithm::broadcast);
  serve("average", &Algorithm::average);
  serve("keep_codec_state", &Algorithm::keep_codec_state);
  serve("pad_rows", &Algorithm::pad_rows);
  serve("claim", &Algorithm::only_order);
  serve("follow", &Algorithm::only_order);
}

void Algorithm::run(const std::string& op, Operands& operands, Numbers numbers) {
  const auto found = ops_.find(op);
  if (found == ops_.end()) throw std::invalid_argument(text("this plan has no op named ", op));
  try {
    if (!rounds_.is_void()) found->second(operands, numbers);
  } catch (const CommunicationError&) {
    if (!rounds_.absorbs_failure()) throw;
  }
}

void Algorithm::broadcast(Operands& variables, int root_rank) {
  broadcast_from(host_.first_of(root_rank), variables.all());
}

void Algorithm::broadcast_from(int root, const Tensors& variables) {
  steps_.require_closed();
  device_.on_host(variables, [&](const Tensors& values) {
    host_.run({Call::Kind::kBroadcast, DType::kByte, root}, buffer_over(values));
    return host_.replica() != root;
  });
  drift_.restart();
}

void Algorithm::average(Operands& variables) {
  steps_.require_closed();
  device_.on_host(variables.all(), [&](const Tensors& values) {
    for (const auto& [dtype, buffer] : buffers_by_dtype(values)) {
      host_.run({Call::Kind::kSynchronize, dtype}, buffer);
    }
    return true;
  });
}

// The count of steps, and then the codecs' state if this rank has any.
void Algorithm::keep_codec_state(Operands& kept) {
  Tensors tensors = kept.all();
  tensors.resize(2, {nullptr, 0, DType::kFloat32, nullptr});
  codecs_.steps = tensors[0];
  codecs_.state = tensors[1];
  compressor_ = device_.make_compressor(std::move(codecs_));
}

void Algorithm::leave_join(const Tensors& variables) {
  join_.end();
  std::vector<int64_t> steps(host_.replicas());
  steps[host_.replica()] = steps_.count();
  host_.run({Call::Kind::kJoin, DType::kInt64, -1, -1, Op::kSum},
            Buffer(steps.data(), steps.size() * sizeof(int64_t)));
  const auto last = std::max_element(steps.begin(), steps.end());
  steps_.set_count(*last);
  broadcast_from(last - steps.begin(), variables);
}

void Algorithm::replace_rows(Operands& operands, Tensors rows, int64_t extra_row) {
  for (size_t i = 0; i < rows.size(); ++i) {
    const auto [value_bytes, last_axis] = operands.row_of(i);
    const int64_t width = i % 2 == 0 ? 1 : last_axis;
    for (int times = extra_row >= 0 && i < 2 ? 2 : 0; times > 0; --times) {
      char* const added = extend(rows[i], width * value_bytes);
      if (i == 0) std::memcpy(added, &extra_row, value_bytes);  // the low bytes come first
    }
    operands.replace(i, rows[i],
                     {static_cast<int64_t>(rows[i].bytes / value_bytes) / width, width});
  }
}

}  // namespace pdc
