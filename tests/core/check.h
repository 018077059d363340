// The least that these tests need: named cases that tests/test_core.py lists and runs.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>

inline std::map<std::string, std::function<void()>>& all_tests() {
  static std::map<std::string, std::function<void()>> tests;
  return tests;
}

#define TEST(name)                                                          \
  static void name();                                                       \
  static const bool name##_added = all_tests().emplace(#name, name).second; \
  static void name()

#define CHECK(condition) \
  ((condition)           \
       ? void()          \
       : throw std::logic_error(__FILE__ ":" + std::to_string(__LINE__) + ": " #condition))

// It has no sanitizer, and is optimised.
inline bool is_full_test() { return std::getenv("PDC_FULL_TEST") != nullptr; }

inline long entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}
