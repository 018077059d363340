// Copies through a box: shared memory that a peer has just written, and this rank writes next.
#pragma once

#include <cstddef>

namespace pdc {

// Results too large to stay in a cache are streamed past it, which saves reading their old values.
enum class Stores { kCached, kStreamed };

inline Stores stores_for(size_t result_bytes) {
  return result_bytes < (4 << 20) ? Stores::kCached : Stores::kStreamed;
}

// Takes the box's bytes to `out`, and puts those of `in` in their place, unless that is null.
void swap_box(char* box, const char* in, char* out, size_t bytes, Stores stores);

// Like memcpy, which cannot know that a piece is part of something large.
void copy_piece(const char* in, char* out, size_t bytes, Stores stores);

}  // namespace pdc
