#pragma once

#include <mutex>

namespace pdc {

// Access to the process's only T, under a lock for as long as this object lives. The T is never
// destroyed: scopes, and the handles in them, may outlive static objects.
template <typename T>
class Global {
 public:
  T* operator->() const { return &only().second; }

 private:
  static std::pair<std::mutex, T>& only() {
    static auto* const made = new std::pair<std::mutex, T>;
    return *made;
  }

  const std::lock_guard<std::mutex> lock_{only().first};
};

}  // namespace pdc
