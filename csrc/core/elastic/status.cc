#include "core/elastic/status.h"

#include <algorithm>
#include <cstring>

namespace pdc {
namespace {

constexpr std::bitset<kMostPlaces> kOneWord{UINT64_MAX};

struct WordWriter {
  std::string bytes;

  template <typename Number>
  void word(const Number& number) {
    const uint64_t value = static_cast<uint64_t>(number);
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  template <typename List, typename Each>
  void list(const List& items, Each each) {
    word(items.size());
    for (const auto& item : items) each(item);
  }
  void bits(const std::bitset<kMostPlaces>& set) {
    for (size_t at = 0; at < set.size(); at += 64) word((set >> at & kOneWord).to_ullong());
  }
  template <typename Each>
  void maybe(const std::optional<View>& view, Each each) {
    word(view.has_value());
    if (view) each(*view);
  }
};

struct WordReader {
  std::string_view rest;
  bool is_whole = true;

  uint64_t next() {
    uint64_t value = 0;
    if ((is_whole &= rest.size() >= sizeof value)) {
      std::memcpy(&value, rest.data(), sizeof value);
      rest.remove_prefix(sizeof value);
    }
    return value;
  }
  template <typename Number>
  void word(Number& number) {
    number = static_cast<Number>(next());
  }
  template <typename List, typename Each>
  void list(List& items, Each each) {
    for (uint64_t count = next(); count > 0 && is_whole; --count) {
      typename List::value_type item{};
      each(item);
      items.insert(items.end(), std::move(item));
    }
  }
  void bits(std::bitset<kMostPlaces>& set) {
    for (size_t at = 0; at < set.size(); at += 64) set |= std::bitset<kMostPlaces>(next()) << at;
  }
  template <typename Each>
  void maybe(std::optional<View>& view, Each each) {
    if (next()) each(view.emplace());
  }
};

template <typename Words, typename AnyStatus>
void walk_status(Words& words, AnyStatus& status) {
  const auto all = [&](auto&... numbers) { (words.word(numbers), ...); };
  const auto walk_view = [&](auto& view) {
    all(view.ballot.round, view.ballot.leader, view.start);
    words.list(view.members, [&](auto& each) { all(each.id, each.attempt, each.has_state); });
  };
  all(status.phase, status.attempt, status.accepted.round, status.accepted.leader);
  all(status.state_of.round, status.state_of.leader, status.root, status.history.is_finished);
  all(status.leader, status.listens);
  words.bits(status.links);
  words.maybe(status.history.latest, walk_view);
  words.list(status.history.later, walk_view);
  words.list(status.history.dead, all);
}

}  // namespace

const View::Member* View::find(ProcessId id) const {
  const auto is_before = [](const Member& each, int place) { return place_of(each.id) < place; };
  const auto found = std::lower_bound(members.begin(), members.end(), place_of(id), is_before);
  return found != members.end() && found->id == id ? &*found : nullptr;
}

bool History::mentions(ProcessId id) const {
  const auto has_it = [id](const View& view) { return view.find(id) != nullptr; };
  return (latest && has_it(*latest)) || std::any_of(later.begin(), later.end(), has_it);
}

bool History::knows(const Ballot& ballot) const {
  const auto is_it = [&](const View& view) { return view.ballot == ballot; };
  return (latest && !(latest->ballot < ballot)) || std::any_of(later.begin(), later.end(), is_it);
}

bool History::is_foreign_to(const History& other) const {
  return latest && other.latest && latest->start != other.latest->start;
}

void History::commit(const View& view) {
  latest = view;
  is_finished = false;
  const auto is_over = [this](const View& each) {
    return each.start != latest->start || !(latest->ballot < each.ballot);
  };
  later.erase(std::remove_if(later.begin(), later.end(), is_over), later.end());
  for (auto each = dead.begin(); each != dead.end();) {
    each = mentions(*each) ? std::next(each) : dead.erase(each);
  }
}

void History::merge(const History& other) {
  if (other.latest && (!latest || latest->ballot < other.latest->ballot)) commit(*other.latest);
  is_finished |= other.is_finished && other.latest && other.latest->ballot == latest->ballot;
  for (const View& view : other.later) {
    if (knows(view.ballot) || (latest && view.start != latest->start)) continue;
    const auto is_after = [&](const View& each) { return view.ballot < each.ballot; };
    later.insert(std::find_if(later.begin(), later.end(), is_after), view);
  }
  for (const ProcessId id : other.dead) {
    if (mentions(id)) dead.insert(id);
  }
}

void History::keep_ballots() {
  if (latest) latest->members = std::vector<View::Member>();
  for (View& each : later) each.members = std::vector<View::Member>();
  dead.clear();
}

std::string Status::bytes() const {
  WordWriter words;
  walk_status(words, *this);
  return std::move(words.bytes);
}

std::optional<Status> Status::in(const std::string& bytes) {
  Status status;
  WordReader words{bytes};
  walk_status(words, status);
  if (!words.is_whole || !words.rest.empty()) return std::nullopt;
  return status;
}

}  // namespace pdc
