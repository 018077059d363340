#include "core/collectives/net/opening.h"

#include <cstring>

#include "core/collectives/pieces.h"

namespace pdc {

Opening::Opening(Wires& wires, size_t room)
    : wires_(wires),
      pattern_(wires.pattern()),
      message_bytes_(
          Pieces::piece_bytes(sizeof(Announcement) + pattern_.size * sizeof(double) + room, 1)),
      messages_(new char[2 * pattern_.levels() * message_bytes_]),
      weights_(pattern_.size) {}

void Opening::begin(const Call& call, double weight) {
  call_ = call;
  call_hash_ = call.hash();
  ++count_;
  weights_[pattern_.me] = weight;
  receives_.clear();
  for (int level = 0; level < pattern_.levels(); ++level) {
    receives_.push_back(wires_.near().receive_in_turn(pattern_.ahead(1 << level), count_,
                                                      message(level, false), message_bytes_));
  }
}

void Opening::send(int level, size_t bytes) {
  char* const own = message(level, true);
  const Announcement announcement = wires_.channel().announce(call_);
  std::memcpy(own, &announcement, sizeof announcement);
  const auto weights = reinterpret_cast<double*>(own + sizeof announcement);
  for (int at = 0; at < pattern_.news_at(1 << level); ++at)
    weights[at] = weights_[pattern_.ahead(at)];
  sends_.push_back(wires_.near().send_in_turn(pattern_.behind(1 << level), count_, own,
                                              header_bytes(level) + bytes));
}

void Opening::receive(int level) {
  const int distance = 1 << level;
  Transport::Transfer& transfer = *receives_[level];
  const auto has_come = [&] { return transfer.has_come(); };
  if (const Seconds most = wires_.channel().stay_awake(); most.count() > 0 && !has_come())
    yielder_.yield_until(has_come, [=](auto, auto waited) { return waited < most; });
  transfer.wait();
  wires_.channel().progressed();
  const char* const theirs = message(level, false);
  Announcement announcement;
  std::memcpy(&announcement, theirs, sizeof announcement);
  wires_.channel().hear(call_, wires_.rank_of(pattern_.ahead(distance)), announcement);
  const auto weights = reinterpret_cast<const double*>(theirs + sizeof announcement);
  for (int at = 0; at < pattern_.news_at(distance); ++at)
    weights_[pattern_.ahead(distance + at)] = weights[at];
}

void Opening::begin_bare(const Call& call, double weight) {
  begin(call, weight);
  send(0, 0);
  is_unfinished_ = true;
}

void Opening::finish() {
  if (!std::exchange(is_unfinished_, false)) return;
  for (int level = 0; level < pattern_.levels(); ++level) {
    if (level > 0) send(level, 0);
    receive(level);
  }
  wires_.await(sends_);
}

}  // namespace pdc
