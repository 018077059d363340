#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/base/dtype.h"
#include "core/base/error.h"

namespace pdc {

// A plan's spec as Python has made it, or a part of one: None, a number, a text, a list, or a
// record with named fields. transpiler/plan/spec.py and each rewriter say what is in it.
class Spec {
 public:
  using List = std::vector<Spec>;
  using Record = std::vector<std::pair<std::string, Spec>>;

  Spec() : is_none_(true) {}
  template <typename Number, typename = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Spec(Number number) : number_(number) {}
  Spec(std::string text) : text_(std::move(text)) {}
  Spec(const char* text) : text_(text) {}
  Spec(List items) : items_(std::move(items)) {}
  Spec(Record fields) {
    for (auto& [name, value] : fields) {
      names_.push_back(std::move(name));
      items_.push_back(std::move(value));
    }
  }

  const Spec& operator[](const char* name) const {
    for (size_t i = 0; i < names_.size(); ++i) {
      if (names_[i] == name) return items_[i];
    }
    throw std::invalid_argument(pdc::text("the spec has no field named ", name));
  }
  // Of a list, or the values of a record.
  const List& items() const { return items_; }

  bool is_none() const { return is_none_; }
  double number() const { return number_; }
  // In 32 bits, as Paddle's ops have their settings.
  float single() const { return number_; }
  int64_t whole() const { return number_; }
  bool is_true() const { return number_ != 0; }
  const std::string& text() const { return text_; }
  std::vector<std::string> texts() const {
    std::vector<std::string> all;
    for (const Spec& each : items_) all.push_back(each.text_);
    return all;
  }
  // The enumerator whose name it is. `names` has them all, in order.
  template <typename Enum>
  Enum one_of(const std::vector<std::string>& names) const {
    const auto found = std::find(names.begin(), names.end(), text_);
    if (found == names.end()) throw std::invalid_argument("the spec has an unknown " + text_);
    return static_cast<Enum>(found - names.begin());
  }
  DType dtype() const { return one_of<DType>({std::begin(kDTypeNames), std::end(kDTypeNames)}); }

 private:
  bool is_none_ = false;
  double number_ = 0;
  std::string text_;
  std::vector<std::string> names_;
  List items_;
};

}  // namespace pdc
