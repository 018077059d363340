#pragma once

#include <cstddef>

namespace pdc {

// A way to carry out a collective between hosts, and what it takes of each.
struct Way {
  enum class Name {
    // With the opening.
    kDoubling,  // partners add up all of it, at each distance
    kHalving,   // partners add up half of what is left, and then all gather the sums
    kToAll,     // each gathers what all have
    kByOwners,  // each part is routed to the member that it is for
    kFromRoot,
    // After it, in pipelined rounds.
    kHalvingInRounds,
    kDirect,  // a message for each peer
    kChain,
    kBinaryTree,
  } name;
  double messages;    // that follow each other
  double bytes;       // that it sends meanwhile
  double beside = 0;  // more messages, which overlap. That leaves about half of their cost

  bool rides() const { return name <= Name::kFromRoot; }
};

// Finds the cheapest. All members must give it the same numbers. None of them changes a result.
struct Ways {
  int size;
  size_t round_bytes;    // of the buffer, in a pipeline
  size_t small_bytes;    // of data that can ride in a message of the opening, among up to 192
  size_t message_bytes;  // what a link could carry in the time that a message takes anyway

  size_t room() const;
  // Of a member, in a direct round; and of a broadcast.
  size_t piece_bytes() const;
  size_t broadcast_piece_bytes() const;
  // Of the buffer, in a round of halving.
  size_t slice_bytes() const;

  Way all_reduce(size_t bytes, bool is_tree) const;
  Way broadcast(size_t bytes) const;
  // These take the longest part.
  Way reduce_scatter(size_t bytes, bool is_tree) const;
  Way all_gather(size_t bytes) const;
  Way all_to_all(size_t bytes) const;
};

}  // namespace pdc
