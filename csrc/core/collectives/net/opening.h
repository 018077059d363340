#pragma once

#include "core/base/yielder.h"
#include "core/collectives/net/wires.h"

namespace pdc {

// How every collective between hosts begins: with a message at each distance of the Pattern,
// whatever the call. It has the sender's call, and all that it knows of the step's samples and of
// the weights. A member goes on to the next distance only if the call is its own. So once it is
// through, all are known to be in that call. A small collective's data rides along.
class Opening {
 public:
  // `room` is how much data one message can take.
  Opening(Wires& wires, size_t room);

  // With no data: sends the first message now, and the others in finish().
  void begin_bare(const Call& call, double weight);
  // Does nothing unless one has begun.
  void finish();

  // fill(distance, room) writes what goes out, and returns its size. take(distance, data) gets what
  // has come.
  template <typename Fill, typename Take>
  void run(const Call& call, double weight, Fill fill, Take take) {
    begin(call, weight);
    for (int level = 0; level < pattern_.levels(); ++level) {
      send(level, fill(1 << level, message(level, true) + header_bytes(level)));
      receive(level);
      take(1 << level, message(level, false) + header_bytes(level));
    }
    wires_.await(sends_);
  }

  // By member; of those that it has heard of so far.
  const std::vector<double>& weights() const { return weights_; }
  // For the collective's other messages. Those of unequal calls never meet, which leaves the time
  // to compare: a transport cannot survive a message that is longer than expected.
  uint64_t tag(uint64_t number) const {
    constexpr uint64_t kData = uint64_t{1} << 63;
    return kData | (call_hash_ + (count_ << 32) + number);
  }

 private:
  void begin(const Call& call, double weight);
  void send(int level, size_t bytes);
  void receive(int level);
  size_t header_bytes(int level) const {
    return sizeof(Announcement) + pattern_.news_at(1 << level) * sizeof(double);
  }
  char* message(int level, bool is_own) const {
    return messages_.get() + (2 * level + is_own) * message_bytes_;
  }

  Wires& wires_;
  const Pattern pattern_;
  const size_t message_bytes_;
  const std::unique_ptr<char[]> messages_;
  Call call_;
  uint64_t call_hash_ = 0, count_ = 0;
  bool is_unfinished_ = false;
  std::vector<double> weights_;
  Yielder yielder_;
  Transfers sends_, receives_;
};

}  // namespace pdc
