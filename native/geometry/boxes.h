// Overlaps of boxes that are turned about the vertical axis.
#pragma once

#include <cstdint>
#include <vector>

namespace lattice {

struct RotatedBox {
  double x, y, z, length, width, height, yaw;
};

// Intersection over union of each a with each b, or if `paired` with the b of its own number.
void box_overlaps(const RotatedBox* a, int64_t a_count, const RotatedBox* b, int64_t b_count,
                  bool paired, float* overlaps);

// Goes through the boxes in order, and keeps each that no kept box of its group overlaps by more
// than the threshold. A group's boxes are adjacent.
std::vector<int32_t> unsuppressed(const RotatedBox* boxes, const int32_t* groups, int64_t count,
                                  double threshold, int64_t most_per_group);

}  // namespace lattice
