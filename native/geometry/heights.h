// A point's height above the ground, as the schemas of runs define it.
#pragma once

#include "geometry/window.h"

namespace lattice {

constexpr int kFloorHeights = 4, kTerrainHeights = 9;

// out[point][height] for the first `wanted` of `count` points, on the grid that starts at `origin`.
// Each is log(1 + |voxels|) with the height's sign, at least -1, and NaN where nothing is near.
//
// The kFloorHeights are above the lowest point nearby, at four scales. With `finds_terrain` they
// pass over low noise, and kTerrainHeights are given: three more above the morphological opening
// of those floors, which follows a slope, one above the terrain, and the depth under the top.
void log_heights(const double* xyz, int64_t count, int64_t wanted, std::array<double, 3> origin,
                 std::array<double, 3> size, bool finds_terrain, float* out);

}  // namespace lattice
