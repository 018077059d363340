#include "core/trace/recorder.h"

#include <charconv>

#include "core/base/error.h"

namespace pdc {
namespace {

// Clocks of different machines drift apart by some microseconds in this time.
constexpr uint64_t kUpkeepNanoseconds = 500'000'000;

// Room for any span's event. A stream or printf would take most of the timeline's time.
class Line {
 public:
  Line& operator<<(std::string_view words) {
    end_ += words.copy(end_, std::end(letters_) - end_);
    return *this;
  }
  Line& operator<<(int64_t number) {
    end_ = std::to_chars(end_, std::end(letters_), number).ptr;
    return *this;
  }
  Line& microseconds(int64_t nanoseconds) {
    const int64_t rest = nanoseconds % 1000;
    return *this << nanoseconds / 1000 << (rest < 10 ? ".00" : rest < 100 ? ".0" : ".") << rest;
  }
  std::string_view view() const { return {letters_, static_cast<size_t>(end_ - letters_)}; }

 private:
  char letters_[400];
  char* end_ = letters_;
};

}  // namespace

Recorder::Recorder(std::function<void()> ask_for_time, Timeline& timeline, uint64_t channel,
                   const std::vector<std::string>& terms)
    : ask_for_time_(std::move(ask_for_time)),
      timeline_(timeline),
      tracks_(timeline.claim_tracks(kTracks)) {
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
  ask_for_time_();
}

void Recorder::span(Track track, const char* name, uint64_t began, Arguments arguments) {
  const uint64_t now = Timeline::now();
  Line line;
  line << R"({"ph":"X","pid":)" << timeline_.rank() << R"(,"tid":)" << tracks_ + track;
  line << R"(,"name":")" << name << R"(","ts":)";
  line.microseconds(began) << R"(,"dur":)";
  line.microseconds(now - began) << R"(,"args":{)";
  for (const auto& each : arguments) {
    line << (&each == arguments.begin() ? "\"" : ",\"") << each.first << "\":" << each.second;
  }
  timeline_.add((line << "}},\n").view());
  if (now < next_upkeep_) return;
  next_upkeep_ = now + kUpkeepNanoseconds;
  ask_for_time_();
  timeline_.flush();
}

void Recorder::step(uint64_t number, uint64_t began) {
  span(kSteps, "step", began, {{"step", number}});
  timeline_.flush();
}

void Recorder::collective(uint64_t number, const Call& call, uint64_t arrived, uint64_t began) {
  span(kCollectives, call.name(), began,
       {{"number", number},
        {"step", call.step},
        {"bucket", call.bucket},
        {"bytes", call.count * size_of(call.dtype)},
        {"queued", (began - arrived) / 1000}});
}

void Recorder::wait(uint64_t began) { span(kWaits, "wait", began, {}); }

void Recorder::trouble(const char* kind, const std::string& words) {
  timeline_.add(text(R"({"ph":"i","s":"p","pid":)", timeline_.rank(), R"(,"tid":)", tracks_,
                     R"(,"name":")", kind, R"(","ts":)", Timeline::now() / 1000,
                     R"(,"args":{"text":)", Timeline::quoted(words), "}},\n"));
  timeline_.flush();
}

}  // namespace pdc
