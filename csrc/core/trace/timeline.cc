#include "core/trace/timeline.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "core/base/clock.h"
#include "core/base/error.h"

namespace pdc {
namespace {

constexpr const char* kTimelineVariable = "PADDLE_COLLECTIVE_TIMELINE";
constexpr size_t kUnwrittenBytes = 64 << 10;

bool write_all(const Fd& file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t done = write(file.get(), bytes.data(), bytes.size());
    if (done < 0 && errno != EINTR) return false;
    bytes.remove_prefix(std::max<ssize_t>(done, 0));
  }
  return true;
}

}  // namespace

std::string Timeline::folder_from_environment() {
  const char* const folder = std::getenv(kTimelineVariable);
  return folder ? folder : "";
}

Timeline::Timeline(const std::string& folder, const Job& job, uint64_t run, const Job* whole,
                   size_t part_bytes)
    : rank_(whole ? whole->rank : job.rank),
      stem_(std::filesystem::absolute(folder) / text("run-", run, ".rank-", rank_, ".part-")),
      part_bytes_(part_bytes) {
  const std::string name = (whole ? *whole : job).name(rank_);
  std::string members;
  for (int place = 0; whole && place < whole->size(); ++place) {
    if (std::count(job.endpoints.begin(), job.endpoints.end(), whole->endpoints[place]) == 0)
      continue;
    members += text(members.empty() ? "" : ",", place);
  }
  declared_[0] =
      about("paddle_collective", text(R"("version":)", kVersion, R"(,"ranks":)", job.size(),
                                      whole ? R"(,"members":[)" + members + "]" : "")) +
      about("process_name", R"("name":)" + quoted(name));
  std::error_code ignored;  // opening the file gives the reason
  std::filesystem::create_directories(folder, ignored);
  if (begin_part()) return;
  throw CommunicationError(text(name, " cannot write its timeline to ", folder, ": ", errno_text(),
                                ". Set ", kTimelineVariable,
                                " to a folder that it can write to, or unset it."));
}

uint64_t Timeline::now() {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

std::string Timeline::quoted(std::string_view words) {
  std::string json = "\"";
  for (const unsigned char letter : words) {
    char code[8] = {static_cast<char>(letter)};
    if (letter < ' ' || letter == '"' || letter == '\\') {
      std::snprintf(code, sizeof code, "\\u%04x", letter);
    }
    json += code;
  }
  return json + '"';
}

std::string Timeline::path_of(int part) const { return text(stem_, part, ".json"); }

std::string Timeline::about(const char* name, const std::string& arguments) const {
  return text(R"({"ph":"M","pid":)", rank_, R"(,"tid":0,"name":")", name, R"(","args":{)",
              arguments, "}},\n");
}

void Timeline::remove(const std::string& stem) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  for (const auto& file : fs::directory_iterator(fs::path(stem).parent_path(), ignored)) {
    if (file.path().string().rfind(stem, 0) == 0) fs::remove(file, ignored);
  }
}

void Timeline::note_change(const std::string& words) {
  const std::string event = about("change", R"("text":)" + quoted(words));
  std::lock_guard lock(mutex_);
  declared_[0] += event;
  unwritten_ += event;
  flush_locked();
}

bool Timeline::begin_part() {
  if (++part_ >= 2) unlink(path_of(part_ - 2).c_str());
  const std::string path = path_of(part_);
  file_ = Fd([&] { return open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666); });
  std::string head = "[\n";
  for (const auto& entry : declared_) head += entry.second;
  written_ = 0;
  return file_ && write_all(file_, head);
}

int Timeline::claim_tracks(int count) {
  std::lock_guard lock(mutex_);
  return (tracks_ += count) - count;
}

void Timeline::declare(int key, const std::string& events) {
  std::lock_guard lock(mutex_);
  unwritten_ += declared_[key] = events;
  flush_locked();
}

void Timeline::withdraw(int key) {
  std::lock_guard lock(mutex_);
  flush_locked();
  declared_.erase(key);
}

void Timeline::add(std::string_view events) {
  std::lock_guard lock(mutex_);
  unwritten_ += events;
  if (unwritten_.size() >= kUnwrittenBytes) flush_locked();
}

void Timeline::note_clock(uint64_t asked, uint64_t theirs) {
  const uint64_t round_trip = now() - asked, middle = asked + round_trip / 2;
  add(text(R"({"ph":"i","pid":)", rank_, R"(,"tid":0,"name":"clock","ts":)", middle / 1000,
           R"(,"args":{"offset":)", static_cast<int64_t>(theirs - middle) / 1000, R"(,"error":)",
           round_trip / 2000 + 1, "}},\n"));
}

void Timeline::flush() {
  std::lock_guard lock(mutex_);
  flush_locked();
}

void Timeline::flush_locked() {
  written_ += unwritten_.size();
  if (file_ && !(write_all(file_, unwritten_) && (written_ < part_bytes_ || begin_part()))) {
    log(text("the timeline of rank ", rank_, " ends here, and the job goes on: cannot write ",
             path_of(part_), ": ", errno_text(), "."));
    file_ = Fd();
  }
  unwritten_.clear();
}

}  // namespace pdc
