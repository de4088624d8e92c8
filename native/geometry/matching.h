// The exact part of a search in feature space. A matrix product says which pairs can matter.
#pragma once

#include <array>
#include <cstdint>

namespace lattice {

using Match = std::array<double, 2>;  // a squared distance, and a row

struct MatchBlock {
  const double* queries;  // [query][channel]
  const double* sources;  // [source][channel]
  const float* scores;    // [query][source]
  const double* offsets;  // by query: offset - 2 * score is at most the pair's squared distance
  int64_t query_count, source_count, channels, first_row;
};

// Enters a block's sources into `best`, which is a heap of `most` matches for each query, the worst
// first. Blocks come in the order of their rows.
void sift_matches(const MatchBlock& block, int64_t most, Match* best);

}  // namespace lattice
