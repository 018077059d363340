// fp16, bf16, int8 and onebit. A slice has a chunk of blocks for each member, which gets every
// worker's, adds them up in float32, packs the sum, and sends that to all. So a member sends about
// twice the packed size, however many there are.
#include "core/codecs/block_layout.h"

namespace pdc {
namespace {

// Sums are taken this many values at a time, so that they stay in the first cache.
constexpr size_t kServedValues = 8 * kBlockValues;

class BlockCodec : public Codec {
 public:
  BlockCodec(const CodecSetup& setup, BlockFormat format)
      : kernels_(block_kernels(format)),
        members_(setup.members),
        layout_(setup, format),
        stores_(stores_for(layout_.blocks() * kBlockValues * sizeof(float))) {}

  size_t state_size() const override { return layout_.state_size(); }
  size_t packed_bytes() const override { return layout_.packed_bytes(); }
  size_t slices() const override { return layout_.slices(); }
  std::vector<StatePiece> pieces(size_t member) const override { return layout_.pieces(member); }

  void prepare(size_t workers) override {
    workers_ = workers;
    packed_.resize(workers * packed_bytes());
    received_.resize(slices() * (members_ - 1) * workers * layout_.longest_chunk());
  }

  void encode(const Workers& workers, size_t slice) override {
    for (size_t member = 0; member < members_; ++member) {
      const Chunk& chunk = layout_.chunk_of(slice, member);
      for (size_t worker = 0; worker < workers_; ++worker) {
        const auto& [values, state] = workers[worker];
        for (const Run& run : chunk.runs) {
          kernels_.encode(values[run.tensor] + run.first,
                          state.from(layout_.worker_place(run)).keeping(run.kept),
                          packed(chunk) + worker * chunk.bytes + run.offset, run.count, stores_);
        }
      }
    }
  }

  bool exchange(const Workers& workers, Members& members, const AwaitSlice& await) override {
    // All is expected first, and sent as soon as it exists, so the link never waits for a thread.
    std::vector<Members::Exchange> contributions, results;
    for (size_t slice = 0; slice < slices(); ++slice) {
      contributions.push_back(members.expect(to_servers(slice, members.me()), slices() > 1));
      results.push_back(members.expect(from_servers(slice, members.me())));
    }
    for (size_t slice = 0; slice < slices(); ++slice) {
      await(slice);
      members.send(contributions[slice]);
    }
    for (size_t slice = 0; slice < slices(); ++slice) {
      members.await(contributions[slice]);
      serve(slice, members, workers[0].state);
      members.send(results[slice]);
    }
    bool is_finite = true;
    for (size_t slice = 0; slice < slices(); ++slice) {
      members.await(results[slice]);
      is_finite &= decode(slice, workers[0]);
    }
    return is_finite;
  }

 private:
  using Run = BlockLayout::Run;
  using Chunk = BlockLayout::Chunk;

  // This member's workers' bytes, end to end. The result takes the first one's place: it
  // cannot come before that has left.
  char* packed(const Chunk& chunk) { return packed_.data() + workers_ * chunk.offset; }
  char* received(size_t slice, size_t member, size_t me) {
    const size_t place = slice * (members_ - 1) + member - (member > me);
    return received_.data() + place * workers_ * layout_.longest_chunk();
  }

  Routes to_servers(size_t slice, size_t me) {
    Routes routes(members_, workers_ * layout_.longest_chunk());
    for (size_t member = 0; member < members_; ++member) {
      if (member == me) continue;
      const Chunk& theirs = layout_.chunk_of(slice, member);
      routes.to[member] = {packed(theirs), workers_ * theirs.bytes};
      routes.from[member] = {received(slice, member, me),
                             workers_ * layout_.chunk_of(slice, me).bytes};
    }
    return routes;
  }

  Routes from_servers(size_t slice, size_t me) {
    Routes routes(members_, layout_.longest_chunk());
    routes.same_to_all = true;
    const Chunk& own = layout_.chunk_of(slice, me);
    for (size_t member = 0; member < members_; ++member) {
      if (member == me) continue;
      const Chunk& theirs = layout_.chunk_of(slice, member);
      routes.to[member] = {packed(own), own.bytes};
      routes.from[member] = {packed(theirs), theirs.bytes};
    }
    return routes;
  }

  // A scale that is not finite spoils the sum of its block, and so the scale that all get.
  void serve(size_t slice, const Members& members, Residual state) {
    const Chunk& chunk = layout_.chunk_of(slice, members.me());
    float totals[kServedValues];
    for (const Run& run : chunk.runs) {
      const Residual residual = state.from(layout_.server_place(slice, run)).keeping(run.kept);
      for (size_t at = 0; at < run.count; at += kServedValues) {
        const size_t count = std::min(kServedValues, run.count - at);
        const size_t offset = run.offset + kernels_.bytes(at);
        std::fill_n(totals, count, 0);
        for (int member = 0; member < members.size(); ++member) {
          const char* all =
              member == members.me() ? packed(chunk) : received(slice, member, members.me());
          for (size_t worker = 0; worker < workers_; ++worker) {
            kernels_.add(all + worker * chunk.bytes + offset, members.weight(member) / workers_,
                         totals, count);
          }
        }
        kernels_.encode(totals, residual.from(at), packed(chunk) + offset, count, stores_);
      }
    }
  }

  bool decode(size_t slice, const Worker& worker) {
    bool is_finite = true;
    for (size_t member = 0; member < members_; ++member) {
      const Chunk& chunk = layout_.chunk_of(slice, member);
      for (const Run& run : chunk.runs) {
        is_finite &= kernels_.decode(packed(chunk) + run.offset,
                                     worker.values[run.tensor] + run.first, run.count, stores_);
      }
    }
    return is_finite;
  }

  const BlockKernels& kernels_;
  const size_t members_;
  const BlockLayout layout_;
  const Stores stores_;

  size_t workers_ = 0;
  std::vector<char> packed_, received_;
};

[[maybe_unused]] const bool kHasBlockCodecs = [] {
  for (const auto& [name, format] : kBlockCodecs) add_codec<BlockCodec>(name, format);
  return true;
}();

}  // namespace
}  // namespace pdc
