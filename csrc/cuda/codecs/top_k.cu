#include "core/codecs/top_k_layout.h"
#include "cuda/codecs/codec.h"
#include "cuda/kernels/largest.h"

namespace pdc::gpu {
namespace {

class TopKCodec : public Codec {
 public:
  TopKCodec(const CodecSetup& setup, CodecContext context)
      : stream_(context.stream),
        codec_groups_(context.codec_groups),
        layout_(setup),
        messages_(stream_, codec_groups_.workers->size() * layout_.words()) {
    size_t notes = 0;
    for (const TopKLayout::Part& part : layout_.parts) {
      if (!part.shape.is_vector()) notes += Search::notes_for(part.shape.count());
    }
    notes_ = {stream_, notes};
  }

  void run(const std::vector<Floats>& values, CodecState state, int* flag) override {
    NcclGroup& workers = *codec_groups_.workers;
    write_message(values, state, message_of(workers.member()));
    workers.all_gather({reinterpret_cast<char*>(messages_.data()), messages_.size() * sizeof(float),
                        DType::kByte, nullptr});
    fill_with_zeros(stream_, values);
    // One worker after another, so that all add in the same order.
    std::vector<Floats> sent;
    for (int worker = 0; worker < workers.size(); ++worker) {
      float* const message = message_of(worker);
      std::vector<Entries> entries;
      for (size_t tensor = 0; tensor < values.size(); ++tensor) {
        const TopKLayout::Part& part = layout_.parts[tensor];
        entries.push_back({message + part.first_value,
                           part.shape.is_vector() ? nullptr : indices_in(message, part),
                           values[tensor].values, part.sent});
      }
      add_entries(stream_, entries, codec_groups_.weights[worker]);
      sent.push_back({message, layout_.values});
    }
    // What is not finite counts as largest, so it has been sent.
    flag_non_finite(stream_, sent, flag);
  }

 private:
  float* message_of(int worker) const { return messages_.data() + worker * layout_.words(); }
  uint32_t* indices_in(float* message, const TopKLayout::Part& part) const {
    return reinterpret_cast<uint32_t*>(message + layout_.values + part.first_index);
  }

  void write_message(const std::vector<Floats>& values, CodecState state, float* message) {
    std::vector<Scaling> vectors;
    std::vector<Search> searches;
    uint32_t* notes = notes_.data();
    for (size_t tensor = 0; tensor < values.size(); ++tensor) {
      const TopKLayout::Part& part = layout_.parts[tensor];
      const auto [given, count] = values[tensor];
      if (part.shape.is_vector()) {
        vectors.push_back({given, message + part.first_value, count});
        continue;
      }
      searches.push_back({given, count, part.residual, part.velocity, part.shape.momentum,
                          static_cast<uint32_t>(part.sent), message + part.first_value,
                          indices_in(message, part), notes});
      notes += Search::notes_for(count);
    }
    set_to_zeros(stream_, message, layout_.words() * sizeof(float));
    scale(stream_, vectors, 1);
    take_largest(stream_, searches, state);
  }

  const cudaStream_t stream_;
  const CodecGroups& codec_groups_;
  const TopKLayout layout_;
  const Array<float> messages_;  // by worker
  Array<uint32_t> notes_;
};

[[maybe_unused]] const bool kHasTopK = add_codec<TopKCodec>("topk");

}  // namespace
}  // namespace pdc::gpu
