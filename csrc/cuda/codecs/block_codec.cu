// A member serves the same chunks as on the CPU, but gets all of them in one message.
#include "core/codecs/block_layout.h"
#include "cuda/codecs/codec.h"
#include "cuda/kernels/blocks.h"

namespace pdc::gpu {
namespace {

class BlockCodec : public Codec {
 public:
  BlockCodec(const CodecSetup& setup, BlockFormat format, CodecContext context)
      : stream_(context.stream), workers_(*context.codec_groups.workers), format_(format) {
    const BlockLayout layout(setup, format);
    const int per_member = context.codec_groups.workers_per_member, me = workers_.member();
    std::vector<size_t> starts{0}, offsets,
        served_offsets;  // of each member's message, and each run
    for (int member = 0; member < static_cast<int>(setup.members); ++member) {
      size_t end = starts.back();
      for (size_t slice = 0; slice < layout.slices(); ++slice) {
        for (const BlockLayout::Run& run : layout.chunk_of(slice, member).runs) {
          sources_.push_back(run);
          runs_.push_back({nullptr, nullptr, layout.worker_place(run), run.count, run.kept});
          offsets.push_back(end);
          if (member * per_member == me) {
            served_.push_back(
                {nullptr, nullptr, layout.server_place(slice, run), run.count, run.kept});
            served_offsets.push_back(end);
          }
          end += divide_up(block_kernels(format).bytes(run.count), 4) * 4;
        }
      }
      starts.push_back(end);
    }

    const size_t own_start = starts[me / per_member];
    const size_t own_bytes = me % per_member == 0 ? starts[me / per_member + 1] - own_start : 0;
    memory_ = {stream_, starts.back() + workers_.size() * own_bytes};
    char *const packed = memory_.data(), *const received = packed + starts.back();
    for (size_t i = 0; i < runs_.size(); ++i) runs_[i].wire = packed + offsets[i];
    for (size_t i = 0; i < served_.size(); ++i) served_[i].wire = packed + served_offsets[i];
    for (int worker = 0; worker < workers_.size(); ++worker) {
      from_workers_.push_back({worker, received + worker * own_bytes, own_bytes});
      if (worker != me) to_workers_.push_back({worker, packed + own_start, own_bytes});
      if (worker % per_member != 0) continue;
      const size_t* const start = &starts[worker / per_member];
      to_servers_.push_back({worker, packed + start[0], start[1] - start[0]});
      if (worker != me) from_servers_.push_back(to_servers_.back());
    }

    const std::vector<float>& weights = context.codec_groups.weights;
    weights_ = {stream_, weights.size()};
    carry(stream_, weights.data(), weights_.data(), weights.size() * sizeof(float));
    contributions_ = {received - (packed + own_start), own_bytes, weights_.data(), workers_.size()};
  }

  void run(const std::vector<Floats>& values, CodecState state, int* flag) override {
    for (size_t i = 0; i < runs_.size(); ++i) {
      runs_[i].values = values[sources_[i].tensor].values + sources_[i].first;
    }
    encode(stream_, format_, runs_, state);
    workers_.exchange(to_servers_, from_workers_);
    serve(stream_, format_, served_, state, contributions_);
    workers_.exchange(to_workers_, from_servers_);
    decode(stream_, format_, runs_, flag);
  }

 private:
  const cudaStream_t stream_;
  NcclGroup& workers_;
  const BlockFormat format_;
  std::vector<BlockLayout::Run> sources_;  // of runs_
  std::vector<BlockRun> runs_, served_;
  // A message for each server, which its result then replaces; and what a server gets.
  Array<char> memory_;
  std::vector<NcclGroup::Message> to_servers_, from_workers_, to_workers_, from_servers_;
  Array<float> weights_;
  Contributions contributions_{};
};

[[maybe_unused]] const bool kHasBlockCodecs = [] {
  for (const auto& [name, format] : kBlockCodecs) gpu::add_codec<BlockCodec>(name, format);
  return true;
}();

}  // namespace
}  // namespace pdc::gpu
