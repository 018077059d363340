#include "core/timeline/recorder.h"

#include <cinttypes>

#include "core/base/error.h"

namespace pdc {
namespace {

// Clocks of different machines drift apart by some microseconds in this time.
constexpr uint64_t kUpkeepNanoseconds = 500'000'000;

}  // namespace

Recorder::Recorder(Control& control, Timeline& timeline, uint64_t channel,
                   const std::vector<std::string>& terms)
    : control_(control), timeline_(timeline), tracks_(timeline.claim_tracks(kTracks)) {
  const auto about = [&](int track, const char* name, const std::string& arguments) {
    return text(R"({"ph":"M","pid":)", timeline_.rank(), R"(,"tid":)", tracks_ + track,
                R"(,"name":")", name, R"(","args":{)", arguments, "}},\n");
  };
  std::string lines, events;
  for (const std::string& term : terms)
    lines += (lines.empty() ? "" : ",") + Timeline::quoted(term);
  events = about(0, "channel", text(R"("id":")", channel, R"(","terms":[)", lines, "]"));
  int track = 0;
  for (const char* name : {"steps", "collectives", "waiting"}) {
    events += about(track++, "thread_name", text(R"("name":")", name, " ", tracks_ / kTracks, '"'));
  }
  timeline_.declare(tracks_, events);
  control_.ask_for_time();
}

void Recorder::span(Track track, const char* name, uint64_t began, const char* arguments) {
  const uint64_t now = Timeline::now(), length = now - began;
  char line[400];
  // Not as floats, whose decimal mark follows the locale.
  std::snprintf(line, sizeof line,
                R"({"ph":"X","pid":%d,"tid":%d,"name":"%s","ts":%)" PRIu64 R"(.%03d,"dur":%)" PRIu64
                R"(.%03d,"args":{%s}},%c)",
                timeline_.rank(), tracks_ + track, name, began / 1000, int(began % 1000),
                length / 1000, int(length % 1000), arguments, '\n');
  timeline_.add(line);
  if (now < next_upkeep_) return;
  next_upkeep_ = now + kUpkeepNanoseconds;
  control_.ask_for_time();
  timeline_.flush();
}

void Recorder::step(uint64_t number, uint64_t began) {
  char arguments[32];
  std::snprintf(arguments, sizeof arguments, R"("step":%)" PRIu64, number);
  span(kSteps, "step", began, arguments);
  timeline_.flush();
}

void Recorder::collective(uint64_t number, const Call& call, uint64_t arrived, uint64_t began) {
  char arguments[160];
  std::snprintf(arguments, sizeof arguments,
                R"("number":%)" PRIu64 R"(,"step":%)" PRIu64 R"(,"bucket":%d,"bytes":%)" PRIu64
                R"(,"queued":%)" PRIu64,
                number, call.step, call.bucket, call.count * size_of(call.dtype),
                (began - arrived) / 1000);
  span(kCollectives, call.name(), began, arguments);
}

void Recorder::wait(uint64_t began) { span(kWaits, "wait", began, ""); }

void Recorder::trouble(const char* kind, const std::string& words) {
  timeline_.add(text(R"({"ph":"i","s":"p","pid":)", timeline_.rank(), R"(,"tid":)", tracks_,
                     R"(,"name":")", kind, R"(","ts":)", Timeline::now() / 1000,
                     R"(,"args":{"text":)", Timeline::quoted(words), "}},\n"));
  timeline_.flush();
}

}  // namespace pdc
