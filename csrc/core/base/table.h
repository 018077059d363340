#pragma once

#include <map>
#include <stdexcept>
#include <string>

#include "core/base/error.h"

namespace pdc {

// Things of one kind by name. Each adds itself from its own file, when its library is loaded.
template <typename Entry>
class Table {
 public:
  explicit Table(const char* noun) : noun_(noun) {}

  bool add(const std::string& name, Entry entry) { return entries_.emplace(name, entry).second; }
  const Entry& at(const std::string& name) const {
    if (const auto found = entries_.find(name); found != entries_.end()) return found->second;
    throw std::invalid_argument(text("there is no ", noun_, " named ", name));
  }

 private:
  const char* noun_;
  std::map<std::string, Entry> entries_;
};

}  // namespace pdc
