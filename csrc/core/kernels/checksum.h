// A sum of one term for each 8 bytes, so that any number of threads gives the same result.
#pragma once

#include <cstddef>

#include "core/base/hash.h"

namespace pdc {

// One to one in `word`, so a change within one word always shows.
PDC_SHARED inline uint64_t checksum_term(size_t index, uint64_t word) {
  return mix(index * 0xd1b54a32d192ed03, word);
}

// The last word is filled up with zeros.
uint64_t checksum(const char* data, size_t bytes);
// Of a few stretches, spread evenly, and so of all data up to 256 bytes.
uint64_t sampled_checksum(const char* data, size_t bytes);

}  // namespace pdc
