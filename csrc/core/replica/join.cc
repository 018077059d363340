#include "core/replica/join.h"

namespace pdc {

void Join::begin() {
  is_open_ = true;
  host_.set_join_hook(this);
}

void Join::end() {
  is_open_ = is_in_round_ = false;
  host_.set_join_hook(nullptr);
}

void Join::abandon(const std::string& cause) {
  end();
  host_.channel().record_failure(text(host_.name(host_.replica()), " left join() with ", cause,
                                      ". See its log. Restart the job, or run the startup program "
                                      "again on every rank and load a checkpoint."));
}

int Join::serve(int runs, const std::function<void(const Call&)>& take_part,
                const std::function<double(const Call&, const Tensor&)>& fill) {
  if (!is_open_) throw CommunicationError("the startup program has run again inside join().");
  for (;; runs = 0) {
    call_roll(false, runs);
    if (first() < 0) return runs;
    for (Notice notice; (notice = exchange({})).what != Notice::What::kEnd;) {
      const Call& call = notice.call;
      if (notice.what == Notice::What::kOwn) {
        // It then does what the active ranks do, and so takes their notices.
        if (runs > 0) take_part(call);
        continue;
      }
      const Tensor part = new_tensor(call.count * size_of(call.dtype), call.dtype);
      std::fill_n(part.data, part.bytes, 0);
      Buffer buffer = buffer_over({part});
      if (call.root < 0 && call.op == Op::kMean) buffer.weight = runs > 0 ? fill(call, part) : 0;
      run(call, std::move(buffer));
    }
  }
}

void Join::call_roll(bool is_active, int runs) {
  if (!is_open_) return;
  roll_ = std::make_shared<std::vector<int64_t>>(host_.replicas());
  roll_->at(host_.replica()) = 2 * int64_t{runs} + is_active;
  Call call{Call::Kind::kJoin, DType::kInt64};
  call.op = Op::kSum;
  roll_call_ = host_.team().start(0, call, Buffer(roll_->data(), roll_->size() * sizeof(int64_t)),
                                  roll_, Team::Waiting::kLater);
  is_in_round_ = true;
}

int Join::first() {
  if (!is_in_round_) return 0;
  if (!roll_call_) return first_;
  host_.wait(*std::exchange(roll_call_, std::nullopt));
  first_ = -1;
  runs_in_round_ = 0;
  all_are_active_ = true;
  for (int rank = host_.replicas() - 1; rank >= 0; --rank) {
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
  exchange({Notice::What::kEnd});
  is_in_round_ = false;
}

Join::Notice Join::exchange(Notice notice) {
  if (!is_in_round_) return notice;
  const Call call{Call::Kind::kJoin, DType::kByte, first()};
  if (all_are_active_) return notice;
  const auto held = std::make_shared<Notice>(notice);
  const Team::Ticket ticket =
      host_.team().start(0, call, Buffer(held.get(), sizeof notice), held, Team::Waiting::kSoon);
  // An active rank knows what comes, and its backward pass must not wait for earlier buckets.
  if ((*roll_)[host_.replica()] % 2 == 1) return notice;
  host_.wait(ticket);
  return *held;
}

void Join::prepare(Call& call, const Buffer& buffer) {
  if (!is_in_round_ || first() < 0 || all_are_active_) return;
  if (call.root < 0 && call.op == Op::kMean && !buffer.weight) {
    weigh(call.dtype, buffer);
    call.op = Op::kSum;
  }
  call.count = buffer.bytes() / size_of(call.dtype);
  exchange({Notice::What::kCollective, call});
}

void Join::weigh(DType dtype, const Buffer& buffer) {
  const double weight = 1.0 / runs_in_round();
  buffer.for_each({0, buffer.bytes()}, [&](char* data, size_t, size_t bytes) {
    reduce({dtype, weight, {data}, {data}}, bytes / size_of(dtype));
  });
}

void Join::run(const Call& call, Buffer buffer) {
  host_.wait(host_.team().start(0, call, std::move(buffer), nullptr, Team::Waiting::kSoon));
}

}  // namespace pdc
