#include <utility>

#include "core/device/accumulator.h"
#include "core/kernels/reduce.h"

namespace pdc {
namespace {

class CpuAccumulator : public Accumulator {
 public:
  void swap_to(std::shared_ptr<ChunkStore> swap, size_t bytes) override {
    swap_ = std::move(swap);
    bytes_ = bytes;
    for (size_t done = 0; done < bytes; done += kChunk) {
      chunks_.push_back(swap_->add(std::min(kChunk, bytes - done)));
    }
  }

  void add(const Tensors& tensors, double factor) override {
    for_each(tensors, Access::kUpdate,
             [factor](auto& sum, auto value) { sum += weighed(wide(value), factor); });
  }

  void finish(const Tensors& tensors, double factor, double total) override {
    for_each(tensors, Access::kRead, [factor, total](auto& sum, auto& value) {
      using T = std::decay_t<decltype(value)>;
      const Wide<T> all = std::exchange(sum, 0) + weighed(wide(value), factor);
      value = static_cast<T>(all / static_cast<Wide<T>>(total));
    });
    if (swap_) swap_->set_to_zeros(chunks_);
  }

  std::string sums() override {
    std::string sums;
    sums.reserve(bytes_);
    pass(Access::kRead, [&](char* data, Range range) { sums.append(data, range.bytes); });
    return sums;
  }

  void set_sums(std::string_view sums) override {
    if (!swap_) {
      memory_.assign(sums.begin(), sums.end());
      bytes_ = sums.size();
      return;
    }
    swap_->set_to_zeros(chunks_);
    if (sums.empty()) return;
    pass(Access::kUpdate,
         [&](char* data, Range range) { sums.copy(data, range.bytes, range.offset); });
  }

 private:
  using Access = ChunkStore::Access;
  static constexpr size_t kChunk = ChunkStore::kChunkBytes;

  // Visits parts that make up all the sums.
  void pass(Access access, const std::function<void(char*, Range)>& visit) {
    if (!swap_) {
      memory_.resize(bytes_);
      return visit(memory_.data(), {0, bytes_});
    }
    swap_->pass(chunks_, access, [&](size_t at, char* data) {
      visit(data, {at * kChunk, std::min(kChunk, bytes_ - at * kChunk)});
    });
  }

  template <typename Visit>
  void for_each(const Tensors& tensors, Access access, Visit visit) {
    with_float_type(tensors.front().dtype, [&](auto type) {
      using T = decltype(type);
      constexpr size_t kWider = sizeof(Wide<T>) / sizeof(T);
      const Buffer all = buffer_over(tensors);
      if (swap_) require_declared_size(all.bytes() * kWider == bytes_);
      bytes_ = all.bytes() * kWider;
      pass(access, [&](char* sums, Range range) {
        const Range own{range.offset / kWider, range.bytes / kWider};
        all.for_each(own, [&](char* data, size_t at, size_t bytes) {
          auto* const sum = reinterpret_cast<Wide<T>*>(sums + at * kWider);
          T* const values = reinterpret_cast<T*>(data);
          for (size_t i = 0; i < bytes / sizeof(T); ++i) visit(sum[i], values[i]);
        });
      });
    });
  }

  size_t bytes_ = 0;
  std::vector<char> memory_;
  std::shared_ptr<ChunkStore> swap_;
  std::vector<size_t> chunks_;
};

}  // namespace

std::unique_ptr<Accumulator> make_cpu_accumulator() { return std::make_unique<CpuAccumulator>(); }

}  // namespace pdc
