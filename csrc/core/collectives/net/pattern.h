#pragma once

namespace pdc {

// Who talks to whom in the logarithmic collectives. At the distances 1, 2, 4 ... each member sends
// to the one that far behind, and hears from the one that far ahead. Among a power of two, those
// are one partner. Otherwise the members form a ring, as in Bruck's method.
struct Pattern {
  int size, me;

  bool has_pairs() const { return (size & (size - 1)) == 0; }
  int levels() const { return size > 1 ? 32 - __builtin_clz(size - 1) : 0; }
  int ahead(int by) const { return has_pairs() ? me ^ by : (me + by) % size; }
  int behind(int by) const { return has_pairs() ? me ^ by : (me - by + size) % size; }
  // How far ahead it is.
  int offset_of(int member) const {
    return has_pairs() ? me ^ member : (member - me + size) % size;
  }
  // Of how many members a message at that distance can bring news.
  int news_at(int distance) const {
    return distance < size - distance ? distance : size - distance;
  }

  // At such a distance around the ring, as partners are too.
  bool is_near(int member) const {
    const int apart = (member - me + size) % size, back = size - apart;
    return apart > 0 && ((apart & (apart - 1)) == 0 || (back & (back - 1)) == 0);
  }
};

}  // namespace pdc
