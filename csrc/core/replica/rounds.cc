#include "core/replica/rounds.h"

namespace pdc {

void Rounds::prepare(Mode mode, bool wants_change) {
  mode_ = mode;
  wants_change_ = wants_change;
}

void Rounds::begin(uint64_t step) {
  if (!is_elastic_) return;
  wishes_ = std::make_shared<int64_t>(wants_change_);
  ticket_ = host_.start({Call::Kind::kElastic, DType::kInt64, -1, -1, Op::kSum, step},
                        Buffer(wishes_.get(), sizeof *wishes_), wishes_, Team::Waiting::kSoon);
}

bool Rounds::absorbs_failure() {
  if (is_elastic_ && host_.channel().is_cut_short()) mode_ = Mode::kVoid;
  return is_void();
}

Rounds::Outcome Rounds::take_outcome() {
  const auto wishes = std::exchange(wishes_, nullptr);
  if (is_void()) return Outcome::kVoid;
  if (!wishes) return Outcome::kNoRound;
  host_.wait(ticket_);  // the round's other collectives came after it
  return *wishes > 0 ? Outcome::kRoundBeforeChange : Outcome::kRound;
}

}  // namespace pdc
