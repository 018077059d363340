// Each worker sends all others the largest entries of each matrix's residual, and vectors whole.
// With momentum this is Deep Gradient Compression (Lin et al., 2018).
#include "core/base/hash.h"
#include "core/codecs/top_k_layout.h"
#include "core/kernels/largest.h"

namespace pdc {
namespace {

// How many of the wanted entries a sample should hold. With more, fewer others slip in.
constexpr double kWantedInSample = 64;

// Finds the indices of the largest entries exactly. Of equal ones the first win, and zeros never.
class LargestEntries {
 public:
  // Carries out the accumulation on the way.
  const std::vector<uint32_t>& find(const Accumulation& sum, size_t count, size_t wanted) {
    for (const uint32_t floor : {guess_floor(sum, count, wanted), 0u}) {
      indices_.clear();
      accumulate(sum, count, floor, indices_);
      if (indices_.size() >= wanted || floor == 0) break;
    }
    if (indices_.size() <= wanted) return indices_;
    keys_.clear();
    for (uint32_t index : indices_) keys_.push_back(magnitude_bits(sum.residual.after[index]));
    ranked_ = keys_;
    const uint32_t least = nth_largest(ranked_, wanted - 1);
    size_t ties = std::count(ranked_.begin(), ranked_.begin() + wanted, least), kept = 0;
    for (size_t i = 0; i < keys_.size(); ++i) {
      if (keys_[i] > least || (keys_[i] == least && ties > 0 && ties--)) {
        indices_[kept++] = indices_[i];
      }
    }
    indices_.resize(kept);
    return indices_;
  }

 private:
  static uint32_t nth_largest(std::vector<uint32_t>& keys, size_t n) {
    std::nth_element(keys.begin(), keys.begin() + n, keys.end(), std::greater<>());
    return keys[n];
  }

  // A magnitude that all wanted entries are most likely above, and not many others.
  uint32_t guess_floor(const Accumulation& sum, size_t count, size_t wanted) {
    const size_t samples = std::min<double>(kWantedInSample * count / wanted, count / 16);
    const double expected = static_cast<double>(samples) * wanted / count;
    const size_t position = expected + 4 * std::sqrt(expected) + 2;
    if (position >= samples) return 0;
    keys_.clear();
    for (size_t i = 0; i < samples; ++i) {
      keys_.push_back(magnitude_bits(sum.residual_at(mix(count, i) % count)));
    }
    return std::max(nth_largest(keys_, position), 1u) - 1;
  }

  std::vector<uint32_t> indices_, keys_, ranked_;
};

class TopKCodec : public Codec {
 public:
  explicit TopKCodec(const CodecSetup& setup) : members_(setup.members), layout_(setup) {}

  size_t state_size() const override { return layout_.state.size(); }
  size_t packed_bytes() const override { return layout_.words() * sizeof(float); }

  std::vector<StatePiece> pieces(size_t) const override {
    std::vector<StatePiece> pieces;
    for (size_t tensor = 0; tensor < layout_.parts.size(); ++tensor) {
      const Part& part = layout_.parts[tensor];
      if (part.shape.is_vector()) continue;
      pieces.push_back({"residual", tensor, 0, part.shape.count(), part.residual});
      if (part.shape.momentum == 0) continue;
      pieces.push_back({"velocity", tensor, 0, part.shape.count(), part.velocity});
    }
    return pieces;
  }

  void prepare(size_t workers) override {
    own_.resize(workers * layout_.words());
    all_.resize(members_ * own_.size());
  }

  void encode(const Workers& workers, size_t) override {
    for (size_t worker = 0; worker < workers.size(); ++worker) {
      float* const message = own_.data() + worker * layout_.words();
      for (size_t tensor = 0; tensor < layout_.parts.size(); ++tensor) {
        pack(layout_.parts[tensor], workers[worker].values[tensor], workers[worker].state, message);
      }
    }
  }

  bool exchange(const Workers& workers, Members& members, const AwaitSlice& await) override {
    const auto messages_of = [&](int member) {
      return member == members.me() ? own_.data() : all_.data() + member * own_.size();
    };
    Routes routes(members_, own_.size() * sizeof(float));
    routes.same_to_all = true;
    for (int member = 0; member < members.size(); ++member) {
      if (member == members.me()) continue;
      routes.to[member] = {reinterpret_cast<char*>(own_.data()), routes.longest};
      routes.from[member] = {reinterpret_cast<char*>(messages_of(member)), routes.longest};
    }
    Members::Exchange exchange = members.expect(routes);
    await(0);
    members.send(exchange);
    for (size_t tensor = 0; tensor < layout_.parts.size(); ++tensor) {
      std::fill_n(workers[0].values[tensor], layout_.parts[tensor].shape.count(), 0);
    }
    members.await(exchange);

    // What is not finite counts as largest, so it has been sent.
    bool is_finite = true;
    for (int member = 0; member < members.size(); ++member) {
      for (size_t worker = 0; worker < workers.size(); ++worker) {
        const float* const message = messages_of(member) + worker * layout_.words();
        is_finite &= are_finite(message, layout_.values);
        add(message, members.weight(member) / workers.size(), workers[0]);
      }
    }
    return is_finite;
  }

 private:
  using Part = TopKLayout::Part;

  void pack(const Part& part, const float* values, Residual state, float* message) {
    float* const sent = message + part.first_value;
    if (part.shape.is_vector()) return (void)std::copy_n(values, part.sent, sent);
    const Residual velocity = part.shape.momentum != 0 ? state.from(part.velocity) : Residual();
    const Accumulation sum{values, state.from(part.residual), velocity, part.shape.momentum};
    const std::vector<uint32_t>& largest = largest_.find(sum, part.shape.count(), part.sent);
    for (size_t i = 0; i < part.sent; ++i) {
      const bool exists = i < largest.size();
      const uint32_t index = exists ? largest[i] : 0;
      std::memcpy(message + layout_.values + part.first_index + i, &index, sizeof index);
      sent[i] = exists ? std::exchange(sum.residual.after[index], 0) : 0;
      if (exists && velocity.after) velocity.after[index] = 0;
    }
  }

  void add(const float* message, float weight, const Worker& to) const {
    for (size_t tensor = 0; tensor < layout_.parts.size(); ++tensor) {
      const Part& part = layout_.parts[tensor];
      for (size_t i = 0; i < part.sent; ++i) {
        uint32_t index = i;
        if (!part.shape.is_vector()) {
          std::memcpy(&index, message + layout_.values + part.first_index + i, sizeof index);
        }
        to.values[tensor][index] += weight * message[part.first_value + i];
      }
    }
  }

  const size_t members_;
  const TopKLayout layout_;

  LargestEntries largest_;
  std::vector<float> own_, all_;
};

[[maybe_unused]] const bool kHasTopK = add_codec<TopKCodec>("topk");

}  // namespace
}  // namespace pdc
