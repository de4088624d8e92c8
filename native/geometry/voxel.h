// From points to the cells that hold them.
#pragma once

#include <cmath>
#include <limits>
#include <numeric>
#include <string>

#include "geometry/bulk.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace lattice {

constexpr int64_t kCellStep = 64;  // points placed at once

// Returns whether every value has a cell. Written without branches, to be vectorized.
template <class F>
bool floor_cells(const F* values, const F* shift, const F* scale, int count, int32_t* cells) {
  F bounded[4 * kCellStep];
  for (int i = 0; i < count; ++i) {
    const F u = (values[i] - shift[i]) / scale[i];
    bounded[i] = ((u > F(-0x1p31)) & (u < F(0x1p31))) ? u : F(-0x1p31);
  }
  int32_t outside = 0;
  for (int i = 0; i < count; ++i) {
    const F truncated = F(int32_t(bounded[i]));
    cells[i] = int32_t(truncated - (truncated > bounded[i] ? F(1) : F(0)));
    outside |= cells[i] == std::numeric_limits<int32_t>::min();
  }
  return !outside;
}

[[noreturn]] inline void refuse_point(int64_t point, double value) {
  throw std::invalid_argument("point " + std::to_string(point) +
                              (std::isfinite(value)
                                   ? " falls in a voxel outside the range of int32; use a larger "
                                     "voxel_size or a nearer origin"
                                   : " is not finite; drop NaN and infinite points first"));
}

// floor((point - origin) / size) in the points' own precision F, by a true division: a reciprocal
// would move points that lie near a cell face.
//
// A scanner comes back to a cell soon, so the threads first drop the repeats that a small table of
// recent cells finds in each block of points. Only the rest go through the index.
template <size_t N = 4, class F>
Index<int32_t, N> index_cells(const F* points, const int32_t* batches, int64_t count,
                              std::array<double, N - 1> origin, std::array<double, N - 1> size,
                              int32_t* rows) {
  constexpr int64_t kBlock = 16384, kRecentBits = 13;
  constexpr int kAxes = N - 1;
  using Cell = Coord<int32_t, N>;
  F shift[kAxes * kCellStep], scale[kAxes * kCellStep];
  for (int i = 0; i < kAxes * kCellStep; ++i)
    shift[i] = F(origin[i % kAxes]), scale[i] = F(size[i % kAxes]);
  const Buffer storage(count * sizeof(Cell));
  Cell* kept = storage.as<Cell>();
  std::vector<int64_t> starts((count + kBlock - 1) / kBlock + 1);
  parallel_ranges(count, kBlock, [&](int64_t begin, int64_t end) {
    int32_t found = 0, cells[kAxes * kCellStep];
    uint16_t recent[1 << kRecentBits] = {};
    Cell* const own = kept + begin;
    for (int64_t first = begin; first < end; first += kCellStep) {
      const int n = std::min(kCellStep, end - first);
      const F* xyz = points + kAxes * first;
      if (!floor_cells(xyz, shift, scale, kAxes * n, cells)) [[unlikely]]
        for (int i = 0; i < kAxes * n; ++i)
          if (!floor_cells(xyz + i, shift + i, scale + i, 1, cells))
            refuse_point(first + i / kAxes, xyz[i]);
      for (int i = 0; i < n; ++i) {
        Cell cell{batches ? batches[first + i] : 0};
        uint32_t hash = cell[0];
        for (int axis = 0; axis < kAxes; ++axis)
          hash = (hash + uint32_t(cell[axis + 1] = cells[kAxes * i + axis])) * 0x9e3779b1;
        uint16_t& seen = recent[hash >> (32 - kRecentBits)];
        own[found] = cell;
        const int32_t earlier = seen, fresh = (found == 0) | !same(cell, own[earlier]);
        rows[first + i] = seen = earlier + ((found - earlier) & -fresh);
        found += fresh;
      }
    }
    starts[begin / kBlock + 1] = found;
  });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  const Buffer kept_rows(starts.back() * sizeof(int32_t));
  Index<int32_t, N> index = index_produced<int32_t, N>(
      starts.back(), kept_rows.as<int32_t>(), [&](int64_t begin, int64_t end, Cell* out) {
        int64_t block = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1;
        for (; begin < end; begin = starts[++block])
          out = std::copy_n(kept + block * kBlock + begin - starts[block],
                            std::min(end, starts[block + 1]) - begin, out);
      });
  parallel_ranges(count, kBlock, [&](int64_t begin, int64_t end) {
    const int32_t* of_kept = kept_rows.as<int32_t>() + starts[begin / kBlock];
    for (int64_t i = begin; i < end; ++i) rows[i] = of_kept[rows[i]];
  });
  return index;
}

}  // namespace lattice
