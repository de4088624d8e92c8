#include <cmath>

#include "check/check.h"
#include "geometry/heights.h"
#include "geometry/matching.h"
#include "geometry/surfaces.h"
#include "geometry/terrain.h"

using namespace lattice;

namespace {

// Flat ground, and one point seven voxels above it.
void check_heights_and_surfaces(int count) {
  std::vector<double> xyz{30, 30, 7};
  std::vector<Coord<double, 4>> ground;
  for (int i = 1; i < count; ++i) {
    ground.push_back({0, draw(0, 600) / 10.0, draw(0, 600) / 10.0, 0});
    xyz.insert(xyz.end(), ground.back().begin() + 1, ground.back().end());
  }
  for (const int kinds : {kFloorHeights, kTerrainHeights}) {
    std::vector<float> heights(count * kinds);
    log_heights(xyz.data(), count, count, {0, 0, 0}, {1, 1, 1}, kinds == kTerrainHeights,
                heights.data());
    CHECK(std::abs(heights[kFloorHeights - 1] - std::log(8)) < 1e-5);
    for (int i = 1; i < count; ++i) CHECK(heights[i * kinds] == 0);
  }
  std::vector<float> terrain(count * kTerrainColumns);
  terrain_features(xyz.data(), count, count, {-450, -450, 0}, {1, 1, 1}, terrain.data());
  CHECK(std::abs(terrain[kAboveGround] - std::log(8)) < 1e-5);
  for (int i = 1; i < count; ++i)
    CHECK(terrain[i * kTerrainColumns + kAboveGround] == 0 &&
          terrain[i * kTerrainColumns + kLevel] == 0);
  std::vector<std::array<float, 2>> shapes(ground.size());
  surface_shapes(ground.data(), ground.size(), 1, 0.01, shapes.data());
  for (const auto& [roughness, upward] : shapes) CHECK(roughness < -4 && upward > 0.999);
}

void check_matches() {
  const double query[] = {2}, sources[] = {5, 1, 2.5, 9, 0}, offsets[] = {0};
  const float scores[5] = {};
  Match best[2] = {{INFINITY, -1}, {INFINITY, -1}};
  sift_matches({query, sources, scores, offsets, 1, 5, 1, 10}, 2, best);
  CHECK(best[0] == (Match{1, 11}) && best[1] == (Match{0.25, 12}));
}

}  // namespace

void check_features() {
  check_heights_and_surfaces(20001);
  check_matches();
}
