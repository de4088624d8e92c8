// From points to the cells that hold them.
#pragma once

#include <cmath>
#include <limits>
#include <string>

#include "geometry/index.h"

namespace lattice {

// floor((point - origin) / size) in the points' own precision F, by a true division: a reciprocal
// would move points that lie near a cell face.
template <class F>
Index<int32_t> index_cells(const F* points, const int32_t* batches, int64_t count,
                           std::array<double, 3> origin, std::array<double, 3> size,
                           int32_t* rows) {
  const F shift[3] = {F(origin[0]), F(origin[1]), F(origin[2])};
  const F scale[3] = {F(size[0]), F(size[1]), F(size[2])};
  return Index<int32_t>(count, count, rows, [&](int64_t i, Coord<int32_t>& cell) {
    cell[0] = batches ? batches[i] : 0;
    for (int axis = 0; axis < 3; ++axis) {
      const F u = (points[3 * i + axis] - shift[axis]) / scale[axis];
      if (!(u >= F(-0x1p31) && u < F(0x1p31))) [[unlikely]]
        throw std::invalid_argument("point " + std::to_string(i) +
                                    (std::isfinite(points[3 * i + axis])
                                         ? " falls in a voxel outside the range of int32; use a "
                                           "larger voxel_size or a nearer origin"
                                         : " is not finite; drop NaN and infinite points first"));
      const int32_t truncated = int32_t(u);
      cell[axis + 1] = truncated - (F(truncated) > u);
    }
    return true;
  });
}

}  // namespace lattice
