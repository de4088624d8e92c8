// Heights on a dense grid, with infinity where there is none.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace lattice {

template <class T>
struct Grid {
  Grid(int columns, int rows, T fill) : columns(columns), rows(rows), cells(columns * rows, fill) {}

  T& operator[](int cell) { return cells[cell]; }
  const T& operator[](int cell) const { return cells[cell]; }
  int size() const { return cells.size(); }

  int columns, rows;
  std::vector<T> cells;
};

using Raster = Grid<float>;

// Each cell merged with all within `radius` along both axes.
template <class F>
Raster over_squares(const Raster& in, int radius, float start, F merge) {
  Raster along(in.columns, in.rows, start), out = along;
  for (int first = 0; first < in.size(); first += in.columns)
    for (int shift = -radius; shift <= radius; ++shift) {
      const float* __restrict from = &in[first];
      float* __restrict to = &along[first];
      for (int x = std::max(0, -shift), end = std::min(in.columns, in.columns - shift); x < end;
           ++x)
        to[x] = merge(to[x], from[x + shift]);
    }
  for (int y = 0; y < in.rows; ++y)
    for (int other = std::max(0, y - radius); other <= std::min(in.rows - 1, y + radius); ++other) {
      const float* __restrict from = &along[other * in.columns];
      float* __restrict to = &out[y * in.columns];
      for (int x = 0; x < in.columns; ++x) to[x] = merge(to[x], from[x]);
    }
  return out;
}

inline Raster eroded(const Raster& in, int radius) {
  return over_squares(in, radius, INFINITY, [](float a, float b) { return b < a ? b : a; });
}

inline Raster summed(const Raster& in, int radius) {
  return over_squares(in, radius, 0, [](float a, float b) { return a + b; });
}

// The second half of an opening. A window counts only where `near` has a height, or one that hangs
// over a scan's edge would keep a roof that the edge cuts.
inline Raster opened(Raster erosion, const Raster& near, int radius) {
  for (int cell = 0; cell < near.size(); ++cell)
    if (near[cell] == INFINITY || erosion[cell] == INFINITY) erosion[cell] = -INFINITY;
  Raster out =
      over_squares(erosion, radius, -INFINITY, [](float a, float b) { return b > a ? b : a; });
  std::replace(out.cells.begin(), out.cells.end(), -INFINITY, INFINITY);
  return out;
}

inline void keep_lowest_two(float (&lowest)[2], float value) {
  lowest[1] = std::min(lowest[1], std::max(lowest[0], value));
  lowest[0] = std::min(lowest[0], value);
}

// How a cell stands above its surroundings by steps, as a roof does and a hill does not.
struct Enclosure {
  float share;   // of the directions in which one steps down
  float height;  // of those steps, in the direction that has the second least
};

// A step is a change of more than `least` from one cell to the next. The walks must stay inside.
inline Enclosure enclosure(const Raster& heights, int cell, int reach, float least) {
  const int row = heights.columns;
  float least_drops[2] = {INFINITY, INFINITY}, share = 0;
  int known = 0;
  for (const int way : {1, -1, row, -row, row + 1, row - 1, 1 - row, -1 - row}) {
    float last = heights[cell], fallen = 0, most = 0;
    int walked = 0;
    for (int step = 1; step <= reach; ++step) {
      const float next = heights[cell + step * way];
      if (next == INFINITY) continue;
      if (std::abs(last - next) > least) most = std::max(most, fallen += last - next);
      last = next, walked = step;
    }
    if (most == 0 && 2 * walked < reach) continue;  // the scan ends that way
    ++known;
    keep_lowest_two(least_drops, most);
    share += std::min(most / (2 * least), 1.0f);
  }
  return {known ? share / known : 0, known > 1 ? least_drops[1] : 0};
}

}  // namespace lattice
