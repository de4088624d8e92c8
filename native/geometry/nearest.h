// Nearest neighbours within a batch, by a k-d tree.
#pragma once

#include "geometry/index.h"

namespace lattice {

struct Neighbour {
  double distance;  // squared
  int32_t row;

  bool operator<(const Neighbour& other) const {
    return distance < other.distance || (distance == other.distance && row < other.row);
  }
};

struct Neighbourhoods {
  std::vector<int32_t> offsets, rows;
  std::vector<float> distances;
};

// For each query, its `most` nearest sources at a squared distance of `reach` or less: nearest
// first, ties to the lower row. More than `edge_limit` edges in all is an error.
Neighbourhoods nearest(const Coord<int64_t>* sources, int64_t source_count,
                       const Coord<int64_t>* queries, int64_t query_count, int64_t most,
                       double reach, int64_t edge_limit);

}  // namespace lattice
