// How a point stands to the terrain, as version 3 of the schemas of runs defines it.
#pragma once

#include <array>
#include <cstdint>

namespace lattice {

// A cell is two voxels wide, and stands for its lowest point. Cells are classed as by a simple
// morphological filter (Pingel, Clarke and McBride, 2013): an object is what a wider opening lowers
// by more than a slope would explain. Heights are log(1 + |voxels|), with their sign.
enum TerrainColumn {
  kAboveGround,                    // the plane of the nearest other cells that are no objects
  kGroundSlope,                    // of that plane
  kGroundMisfit,                   // of those cells from it
  kGroundDistance,                 // to them
  kAboveSteepGround,               // the same plane, if the ground may be steep
  kAboveNeighbours,                // the plane of the nearest other cells of any kind
  kAboveOpening,                   // three: of 5, 13 and 31 cells
  kSteepness = kAboveOpening + 3,  // the slope that the ground would need to include the cell
  kAboveCell,
  kUnderTop,  // the highest point of the nearest cells
  kSupport,   // how far the cell lies above the depth from which it would be low noise
  kDensity,
  kEnclosed,                                // two: the Enclosure within 32 cells
  kAboveWideOpening = kEnclosed + 2,        // two: of 56 and 120 cells
  kWidelyEnclosed = kAboveWideOpening + 2,  // the share of the Enclosure within 112 cells
  kLevel,                                   // a smooth surface through the ground, as a z
  kTerrainColumns
};

// out[point][column] for the first `wanted` of `count` points, on the grid that starts at `origin`.
// kLevel counts from the origin.
void terrain_features(const double* xyz, int64_t count, int64_t wanted,
                      std::array<double, 3> origin, std::array<double, 3> size, float* out);

}  // namespace lattice
