// Nearest neighbours within a batch, by a k-d tree.
#pragma once

#include <functional>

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
// first, ties to the lower row. More than `edge_limit` edges in all is an error, which is raised
// before they are stored. N is 4 or 5.
template <class T, size_t N>
Neighbourhoods nearest(const Coord<T, N>* sources, int64_t source_count, const Coord<T, N>* queries,
                       int64_t query_count, int64_t most, double reach, int64_t edge_limit);

// The same into [query][most] arrays, with distances that are not squared. -1 and infinity fill.
template <size_t N>
void nearest_padded(const Coord<double, N>* sources, int64_t source_count,
                    const Coord<double, N>* queries, int64_t query_count, int64_t most,
                    double reach, int32_t* rows, float* distances);

constexpr int kNeighbourhood = 10;

// Calls take(row, neighbours) with that many nearest of each point of one batch, on any thread.
void for_each_neighbourhood(
    const Coord<double, 4>* points, int64_t count,
    const std::function<void(int32_t, const std::vector<Neighbour>&)>& take);

}  // namespace lattice
