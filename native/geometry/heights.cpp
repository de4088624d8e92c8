#include "geometry/heights.h"

#include <cmath>

#include "geometry/voxel.h"

namespace lattice {
namespace {

using Place = Coord<int32_t, 4>;
using Values = std::vector<float>;

constexpr int kScales[kFloorHeights] = {1, 2, 6, 20};  // in voxels; each looks at 3 x 3 cells
constexpr int kCompany = 4;  // voxels, in 3 x 3 x 3 cells of four voxels' width and two of height
constexpr double kCeiling = 96;  // voxel widths over the terrain; higher is a bird or a cloud
constexpr int kPitRank = 6;      // noise lies kPitDepth under the 6th lowest of 7 x 7 cells
constexpr double kPitDepth = 8;  // voxel widths

constexpr auto lower = [](float a, float b) { return std::min(a, b); };
constexpr auto higher = [](float a, float b) { return std::max(a, b); };

// Groups places, its members, into cells of a given size.
class Cells {
 public:
  Cells(const Place* places, int64_t count, Axes<4> size, int reach = 1, int upwards = 0)
      : rows(count), index(index_parents(places, count, size, rows.data())) {
    const Window<4> window{{2 * reach + 1, 2 * reach + 1, 2 * upwards + 1},
                           {1, 1, 1},
                           {-reach, -reach, -upwards},
                           {1, 1, 1}};
    table_.resize(window.taps() * index.size());
    neighbour_table(index, index.coords(), index.size(), window, true, table_.data());
  }
  Cells(const Cells& finer, int scale, int reach = 1)
      : Cells(finer.index.coords(), finer.index.size(), {scale, scale, 1}, reach) {}

  // From members to their cells.
  template <class V, class F>
  std::vector<V> merged(const std::vector<V>& values, V start, F merge) const {
    std::vector<V> out(index.size(), start);
    for (size_t i = 0; i < rows.size(); ++i) out[rows[i]] = merge(out[rows[i]], values[i]);
    return out;
  }
  Values lowest(const Values& values) const { return merged(values, INFINITY, lower); }

  // Over each cell's neighbours, its own among them.
  template <class V, class F>
  std::vector<V> around(const std::vector<V>& values, V start, F merge) const {
    std::vector<V> out(index.size(), start);
    parallel_ranges(index.size(), 4096, [&](int64_t begin, int64_t end) {
      for (size_t tap = 0; tap < table_.size(); tap += index.size())
        for (int64_t cell = begin; cell < end; ++cell)
          if (const int32_t other = table_[tap + cell]; other >= 0)
            out[cell] = merge(out[cell], values[other]);
    });
    return out;
  }

  Values finite_around(const Values& values, int64_t cell) const {
    Values found;
    for (size_t at = cell; at < table_.size(); at += index.size())
      if (table_[at] >= 0 && std::isfinite(values[table_[at]])) found.push_back(values[table_[at]]);
    return found;
  }

  // From cells to their members.
  template <class V>
  std::vector<V> spread(const std::vector<V>& values) const {
    std::vector<V> out(rows.size());
    for (size_t i = 0; i < rows.size(); ++i) out[i] = values[rows[i]];
    return out;
  }

  Uncleared<int32_t> rows;
  const Index<int32_t, 4> index;

 private:
  Uncleared<int32_t> table_;
};

// The voxels' lowest points, with infinity for a voxel that stands alone.
Values with_company(const Index<int32_t, 4>& voxels, Values lowest, std::array<double, 3> size) {
  const int64_t height = std::clamp(std::nearbyint(2 * size[0] / size[2]), 1.0, 0x1p30);
  const Cells near(voxels.coords(), voxels.size(), {4, 4, height}, 1, 1);
  const auto counts = near.merged(std::vector<int>(voxels.size(), 1), 0, std::plus{});
  const auto company = near.around(counts, 0, std::plus{});
  for (size_t i = 0; i < lowest.size(); ++i)
    if (company[near.rows[i]] < kCompany) lowest[i] = INFINITY;
  return lowest;
}

// The same for a voxel in a deep, narrow pit, as a clump of noise is.
Values outside_pits(const Cells& columns, Values lowest, double width) {
  const Cells blocks(columns, 6, 3);
  const Values floors = blocks.lowest(columns.lowest(lowest));
  Values limits(floors.size(), -INFINITY);
  parallel_ranges(floors.size(), 1024, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block)
      if (Values near = blocks.finite_around(floors, block); near.size() > 2 * kPitRank) {
        std::nth_element(near.begin(), near.begin() + kPitRank - 1, near.end());
        limits[block] = near[kPitRank - 1] - float(kPitDepth * width);
      }
  });
  for (size_t i = 0; i < lowest.size(); ++i)
    if (lowest[i] < limits[blocks.rows[columns.rows[i]]]) lowest[i] = INFINITY;
  return lowest;
}

// For each column, the mean of the nearest cells whose lowest point lies on the ground.
Values terrain_of(const Cells& fine, Values lowest, const Values* opened, double width) {
  constexpr double kSlack[] = {0.5, 1, 3};
  for (int scale = 0; scale < 3; ++scale)
    for (size_t i = 0; i < lowest.size(); ++i)
      if (!(lowest[i] <= opened[scale][i] + float(kSlack[scale] * width))) lowest[i] = INFINITY;
  using Sum = std::array<double, 2>;  // of heights, and their number
  const auto add = [](Sum a, Sum b) { return Sum{a[0] + b[0], a[1] + b[1]}; };
  std::vector<Sum> known;
  for (const float floor : fine.lowest(lowest))
    known.push_back(std::isfinite(floor) ? Sum{floor, 1} : Sum{});
  Values terrain = opened[2];
  for (const int scale : {4, 1}) {
    const Cells cells(fine, scale);
    const auto sums = cells.around(cells.merged(known, Sum{}, add), Sum{}, add);
    for (size_t i = 0; i < terrain.size(); ++i)
      if (const auto [sum, number] = sums[cells.rows[fine.rows[i]]]; number > 0)
        terrain[i] = sum / number;
  }
  return terrain;
}

// For each column, the highest voxel nearby that is neither alone nor far above the terrain.
Values tops_of(const Cells& columns, const Cells& fine, Values real, const Values& terrain,
               double width) {
  for (size_t i = 0; i < real.size(); ++i)
    if (!std::isfinite(real[i]) || real[i] > terrain[columns.rows[i]] + float(kCeiling * width))
      real[i] = -INFINITY;
  const Values in_cells = fine.merged(columns.merged(real, -INFINITY, higher), -INFINITY, higher);
  return fine.spread(fine.around(in_cells, -INFINITY, higher));
}

// A value for each column, in the order of the heights.
std::vector<Values> surfaces_of(const Index<int32_t, 4>& voxels, const Cells& columns,
                                const Values& in_voxels, std::array<double, 3> size,
                                bool finds_terrain) {
  const Values real = finds_terrain ? with_company(voxels, in_voxels, size) : in_voxels;
  const Values lowest = columns.lowest(finds_terrain ? outside_pits(columns, real, size[0]) : real);
  std::vector<Values> surfaces(finds_terrain ? kTerrainHeights : kFloorHeights);
  for (int i = 0; i < kFloorHeights; ++i) {
    const Cells grid(columns, kScales[i]);
    Values floor = grid.around(grid.lowest(lowest), INFINITY, lower);
    surfaces[i] = grid.spread(floor);
    if (!finds_terrain || i == 0) continue;
    std::replace(floor.begin(), floor.end(), INFINITY, -INFINITY);
    surfaces[kFloorHeights + i - 1] = grid.spread(grid.around(floor, -INFINITY, higher));
  }
  if (finds_terrain) {
    const Cells fine(columns, kScales[1]);
    surfaces[7] = terrain_of(fine, lowest, &surfaces[kFloorHeights], size[0]);
    surfaces[8] = tops_of(columns, fine, real, surfaces[7], size[0]);
  }
  return surfaces;
}

Cells columns_of(const Index<int32_t, 4>& voxels) {
  std::vector<Place> flat(voxels.coords(), voxels.coords() + voxels.size());
  for (Place& place : flat) place[3] = 0;
  return Cells(flat.data(), flat.size(), {1, 1, 1}, 0);
}

}  // namespace

void log_heights(const double* xyz, int64_t count, int64_t wanted, std::array<double, 3> origin,
                 std::array<double, 3> size, bool finds_terrain, float* out) {
  Uncleared<int32_t> voxel_of(count);
  const Index<int32_t, 4> voxels = index_cells(xyz, nullptr, count, origin, size, voxel_of.data());
  const auto z_of = [=](int64_t point) { return float(xyz[3 * point + 2] - origin[2]); };
  Values lowest(voxels.size(), INFINITY);
  for (int64_t point = 0; point < count; ++point)
    lowest[voxel_of[point]] = std::min(lowest[voxel_of[point]], z_of(point));
  const Cells columns = columns_of(voxels);
  const std::vector<Values> surfaces = surfaces_of(voxels, columns, lowest, size, finds_terrain);
  const int64_t heights = surfaces.size();
  const float unit = size[2];
  parallel_ranges(wanted, 8192, [&](int64_t begin, int64_t end) {
    for (int64_t point = begin; point < end; ++point)
      for (int64_t i = 0; i < heights; ++i) {
        const float surface = surfaces[i][columns.rows[voxel_of[point]]];
        const float above = (z_of(point) - surface) / unit;
        float& height = out[point * heights + i];
        if (i == kTerrainHeights - 1)
          height = std::log(1 + std::max(-above, 0.0f));
        else if (std::isfinite(surface))
          height = std::max(std::copysign(std::log(1 + std::abs(above)), above), -1.0f);
        else
          height = NAN;
      }
  });
}

}  // namespace lattice
