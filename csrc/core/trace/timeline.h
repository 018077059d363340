#pragma once

#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "core/base/fd.h"
#include "core/base/job.h"

namespace pdc {

// One rank's events, as a Chrome trace with an event a line. docs/timeline.md has the format.
//
// That format needs no closing bracket, so a file is whole after each write. When one is full
// the next is begun, and the one before is removed. Any thread may call any method.
class Timeline {
 public:
  static constexpr int kVersion = 2;
  static constexpr size_t kPartBytes = 32 << 20;

  // Empty unless PADDLE_COLLECTIVE_TIMELINE is set.
  static std::string folder_from_environment();
  // Throws if the folder cannot be written to. If the job is a view, ranks go by their places in
  // the `whole` one.
  Timeline(const std::string& folder, const Job& job, uint64_t run, const Job* whole,
           size_t part_bytes = kPartBytes);
  ~Timeline() { flush(); }

  // In nanoseconds.
  static uint64_t now();
  // As a JSON string.
  static std::string quoted(std::string_view words);

  // Removes the files whose paths begin so.
  static void remove(const std::string& stem);

  const std::string& stem() const { return stem_; }
  int rank() const { return rank_; }
  // A number from which this many tracks are the caller's.
  int claim_tracks(int count);
  // Events that every part begins with, until they are withdrawn by the same key.
  void declare(int key, const std::string& events);
  void withdraw(int key);
  // `events` are whole lines.
  void add(std::string_view events);
  // Rank 0's clock showed `theirs` at some time between `asked` and now.
  void note_clock(uint64_t asked, uint64_t theirs);
  // Of an elastic job's members. Every part has it.
  void note_change(const std::string& words);
  void flush();

 private:
  std::string about(const char* name, const std::string& arguments) const;
  std::string path_of(int part) const;
  bool begin_part();
  void flush_locked();

  const int rank_;
  const std::string stem_;
  const size_t part_bytes_;
  std::mutex mutex_;
  std::map<int, std::string> declared_;
  std::string unwritten_;
  Fd file_;
  int part_ = -1, tracks_ = 1;
  size_t written_ = 0;
};

}  // namespace pdc
