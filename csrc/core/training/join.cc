#include "core/training/join.h"

namespace pdc {

void Join::begin_round(bool is_active, int runs) {
  roll_ = std::make_shared<std::vector<int64_t>>(seat_.replicas());
  roll_->at(seat_.replica()) = 2 * int64_t{runs} + is_active;
  Call call{Call::Kind::kJoin, DType::kInt64};
  call.op = Op::kSum;
  roll_call_ = seat_.team().start(0, call, Buffer(roll_->data(), roll_->size() * sizeof(int64_t)),
                                  roll_, Team::Waiting::kLater);
  is_in_round_ = true;
}

int Join::first() {
  if (!is_in_round_) return 0;
  if (!roll_call_) return first_;
  seat_.wait(*std::exchange(roll_call_, std::nullopt));
  first_ = -1;
  runs_in_round_ = 0;
  all_are_active_ = true;
  for (int rank = seat_.replicas() - 1; rank >= 0; --rank) {
    const int64_t answer = (*roll_)[rank];
    runs_in_round_ += answer / 2;
    if (answer % 2 == 1) first_ = rank;
    all_are_active_ &= answer % 2 == 1;
  }
  return first_;
}

int64_t Join::runs_in_round() {
  first();
  return runs_in_round_;
}

void Join::end_round() {
  if (is_in_round_) announce({Notice::What::kEnd});
  is_in_round_ = false;
}

Join::Notice Join::announce(Notice notice) {
  const Call call{Call::Kind::kJoin, DType::kByte, first()};
  if (all_are_active_) return notice;
  const auto held = std::make_shared<Notice>(notice);
  const Team::Ticket ticket =
      seat_.team().start(0, call, Buffer(held.get(), sizeof notice), held, Team::Waiting::kSoon);
  // An active rank knows what comes, and its backward pass must not wait for earlier buckets.
  if ((*roll_)[seat_.replica()] % 2 == 1) return notice;
  seat_.wait(ticket);
  return *held;
}

void Join::prepare(Call& call, const Buffer& buffer) {
  if (!is_in_round_ || !any_is_active() || all_are_active_) return;
  if (call.root < 0 && call.op == Op::kMean) {
    weigh(call.dtype, buffer);
    call.op = Op::kSum;
  }
  call.count = buffer.bytes() / size_of(call.dtype);
  announce({Notice::What::kCollective, call});
}

void Join::weigh(DType dtype, const Buffer& buffer) {
  const double weight = static_cast<double>(runs_) / runs_in_round();
  buffer.for_each({0, buffer.bytes()}, [&](char* data, size_t, size_t bytes) {
    reduce({dtype, weight, {data}, {data}}, bytes / size_of(dtype));
  });
}

void Join::run(const Call& call, Buffer buffer) {
  seat_.wait(seat_.team().start(0, call, std::move(buffer), nullptr, Team::Waiting::kSoon));
}

}  // namespace pdc
