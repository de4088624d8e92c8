// Tables from the octree. A row's neighbours are children of its parent's neighbours, so a level's
// table follows from the one above, with no lookup for any tap.
#pragma once

#include <span>

#include "geometry/window.h"

namespace lattice {

// How the rows of a set lie in their parents, floor(c / 2). A corner has one bit for each axis,
// the first axis highest, as the taps of a window of size 2 do.
struct Halving {
  int axes = 0;
  int64_t parent_count = 0;
  Uncleared<int32_t> parents;   // by row
  Uncleared<uint8_t> corners;   // by row
  Uncleared<int32_t> children;  // [1 + parent][corner]: a row or -1. Parent -1 has none.
  bool has_repeats = false;

  int64_t rows() const { return parents.size(); }
};

// Fills `children` from the rest.
void link_children(Halving& halving);

// Gives the parents in first-seen order.
template <class T, size_t N>
Index<T, N> halve(const Coord<T, N>* coords, int64_t count, Halving& halving) {
  halving.axes = N - 1;
  halving.parents.resize(count);
  halving.corners.resize(count);
  uint8_t* const corners = halving.corners.data();
  const auto produce = [=](int64_t begin, int64_t end, Coord<T, N>* out) {
    for (int64_t row = begin; row < end; ++row, ++out) {
      const Coord<T, N> site = coords[row];
      int corner = 0;
      (*out)[0] = site[0];
      for (size_t axis = 1; axis < N; ++axis) {
        (*out)[axis] = site[axis] >> 1;
        corner = 2 * corner + (site[axis] & 1);
      }
      corners[row] = corner;
    }
  };
  Index<T, N> index = index_produced<T, N>(count, halving.parents.data(), produce);
  halving.parent_count = index.size();
  link_children(halving);
  return index;
}

// About how many parents there are for each row, from the rows of a sample of the parents.
template <class T, size_t N>
double parent_share(const Coord<T, N>* coords, int64_t count) {
  const int bits = std::clamp(int(std::bit_width(uint64_t(count))) - 10, 0, 16);
  const uint64_t highest = ~uint64_t{0} >> bits;
  std::vector<uint64_t> sampled;
  for (int64_t row = 0; row < count; ++row) {
    Coord<T, N> parent = coords[row];
    for (size_t axis = 1; axis < N; ++axis) parent[axis] >>= 1;
    const uint64_t hash = hash_of(parent);
    if (hash <= highest) sampled.push_back(hash);
  }
  std::sort(sampled.begin(), sampled.end());
  const double rows = sampled.size();
  return rows ? (std::unique(sampled.begin(), sampled.end()) - sampled.begin()) / rows : 1;
}

// table[corner][parent] = child: that of a window of size 2 and stride 2.
void children_table(const Halving& halving, int32_t* table);

// Its inverse: table[corner][row] = parent, if the row lies in that corner.
void parents_table(const Halving& halving, int32_t* table);

// The parents in the order of their rows, for an order that keeps each one's children together.
void parents_in_order(const Halving& halving, const int32_t* order, int32_t* parents);

// table[tap][row] of the finest set, for taps that each lie at most two cells away on every axis.
// `offsets` is [tap][axis]. `halvings` run from the finest up, and `top` is the [3^axes][row] table
// of the last one's parents.
void refined_table(std::span<const Halving* const> halvings, const int32_t* top,
                   std::span<const int> offsets, int32_t* table);

}  // namespace lattice
