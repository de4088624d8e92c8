// Work on float64 points, each of which is its batch and then its position. N is 4 or 5.
#pragma once

#include "geometry/index.h"

namespace lattice {

// Farthest-point sampling. Batch b gets rows[offsets[b] .. offsets[b + 1]), of at most its size. It
// starts from its first row, ties go to the lower row, and no row is chosen twice.
template <size_t N>
void farthest_points(const Coord<double, N>* points, int64_t count, const int32_t* offsets,
                     int32_t* rows);

// For each of `count` lists of `width` rows, ended early by -1, the unit vector along which those
// points vary least. It is (0, 0, 1) for fewer than three. Its sign means nothing.
void surface_normals(const Coord<double, 4>* points, const int32_t* rows, int64_t count,
                     int64_t width, float* normals);

}  // namespace lattice
