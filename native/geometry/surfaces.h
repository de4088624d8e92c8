// The shape of the surface at each point, which is finer than a voxel can show.
#pragma once

#include "geometry/index.h"

namespace lattice {

// Of each point's ten nearest, itself included: the log of their distance from their
// plane, in `unit`s and at least `floor`, and the upward part of that plane's normal.
void surface_shapes(const Coord<double, 4>* points, int64_t count, double unit, double floor,
                    std::array<float, 2>* out);

}  // namespace lattice
