#include "core/control/survey.h"

#include <algorithm>

#include "core/base/error.h"

namespace pdc {
namespace {

constexpr size_t kMaxPlaces = 6, kMaxRanksInPlace = 8;

std::string place_of(const std::optional<Progress>& progress, uint64_t collective,
                     const Call& call) {
  if (!progress) return "no answer, so stopped, cut off or not yet started";
  const auto& [started, finished, last, waits_elsewhere, other, has_left, blocked] = *progress;
  if (has_left && started == finished && finished < collective) {
    return started == 0 ? "left before its first collective" : "left after " + last.label();
  }
  if (started >= collective) {
    if (finished >= collective) return "past this collective";
    const bool differs = started == collective && last.label() != call.label();
    return differs ? "went another way, into " + last.describe() : "in this collective";
  }
  if (waits_elsewhere) {
    return text("went another way, into ", other.describe(), " of another program or communicator");
  }
  if (started == 0) return "fell behind, and has not reached its first collective";
  return text("fell behind, ", finished < started ? "still in " : "after ", last.label());
}

}  // namespace

std::vector<int> missing_from(const Survey& survey, uint64_t collective) {
  std::vector<int> absent, held_up;
  for (const auto& [rank, progress] : survey) {
    if (progress && progress->started >= collective) continue;
    (progress && progress->finished < progress->started ? held_up : absent).push_back(rank);
  }
  return absent.empty() ? held_up : absent;
}

std::string compare_ranks(const Survey& survey, uint64_t collective, const Call& call) {
  std::map<std::string, std::vector<int>> by_place;
  for (const auto& [rank, progress] : survey) {
    by_place[place_of(progress, collective, call)].push_back(rank);
  }
  std::vector<std::pair<std::string, std::vector<int>>> places(by_place.begin(), by_place.end());
  // The odd ones out come first.
  std::stable_sort(places.begin(), places.end(),
                   [](const auto& a, const auto& b) { return a.second.size() < b.second.size(); });
  places.resize(std::min(places.size(), kMaxPlaces));
  std::string all;
  for (const auto& [place, ranks] : places) {
    all += ranks.size() == 1 ? " Rank" : " Ranks";
    for (size_t i = 0; i < std::min(ranks.size(), kMaxRanksInPlace); ++i) {
      all += text(i > 0 ? ", " : " ", ranks[i]);
    }
    if (ranks.size() > kMaxRanksInPlace)
      all += text(" and ", ranks.size() - kMaxRanksInPlace, " more");
    all += text(": ", place, ".");
  }
  return all;
}

}  // namespace pdc
