#include "geometry/terrain.h"

#include <map>

#include "geometry/raster.h"
#include "geometry/voxel.h"
#include "geometry/window.h"

namespace lattice {
namespace {

// In cells. Blocks lie on the grid that all tiles share.
constexpr int kBlock = 240, kMargin = 48, kSearch = 20, kWidestOpening = 15, kWalk = 32;
constexpr int kCoarse = 8, kCoarseWalk = 14;  // the cells in a coarse one, and a walk over those
constexpr int kSupporters = 40;               // cells, of which two must lie about as low
constexpr float kSlope = 0.15, kSteepSlope = 0.6;

using Place = std::array<int64_t, 2>;

// All lengths are in cells, and x and y count from the cell's corner.
struct Cell {
  float x = 0, y = 0, z = INFINITY, top = -INFINITY;
  int32_t points = 0;
  bool is_wanted = false;
  float support = 0, density = 0;
  bool is_noise() const { return support < 0; }
};

struct Plane {
  float z, by_x = 0, by_y = 0, misfit = 0, distance = kSearch;
  float at(float x, float y) const { return z + by_x * x + by_y * y; }
};

// What a cell's points share.
struct Surroundings {
  Plane ground, steep_ground, neighbours, level;
  float openings[3], wide_openings[2], steepness, top, widely_enclosed;
  Enclosure enclosed;
};

struct Offset {
  int x, y, sector;
};

// Every other cell within kSearch, the nearest first.
const std::vector<Offset>& spiral() {
  static const std::vector<Offset> offsets = [] {
    std::multimap<int, Offset> by_distance;
    for (int y = -kSearch; y <= kSearch; ++y)
      for (int x = -kSearch; x <= kSearch; ++x) {
        const int square = x * x + y * y, sector = std::lround(std::atan2(y, x) * 4 / M_PI) & 7;
        if (square && square <= kSearch * kSearch) by_distance.insert({square, {x, y, sector}});
      }
    std::vector<Offset> sorted;
    for (const auto& [square, offset] : by_distance) sorted.push_back(offset);
    return sorted;
  }();
  return offsets;
}

// A block's cells and those around it, with room for every search.
struct Patch {
  Place corner;
  Grid<int32_t> cells;
  int place_of(const Coord<int32_t, 4>& c) const {
    return (c[2] - corner[1]) * cells.columns + c[1] - corner[0];
  }
};

class Terrain {
 public:
  Terrain(const double* xyz, int64_t count, int64_t wanted, std::array<double, 3> origin,
          double width)
      : xyz_(xyz),
        origin_(origin),
        width_(width),
        cell_of_(count),
        index_(index_cells(xyz, nullptr, count, {origin[0], origin[1], -1e299},
                           {width, width, 1e300}, cell_of_.data())),
        cells_(index_.size()) {
    for (int64_t point = 0; point < count; ++point) {
      Cell& cell = cells_[cell_of_[point]];
      const auto [x, y, z] = within_cell(point);
      if (std::tie(z, x, y) < std::tie(cell.z, cell.x, cell.y)) cell.x = x, cell.y = y, cell.z = z;
      cell.top = std::max(cell.top, z), ++cell.points, cell.is_wanted |= point < wanted;
    }
    for (int32_t cell = 0; cell < index_.size(); ++cell)
      blocks_[{floor_div(at(cell)[1], kBlock), floor_div(at(cell)[2], kBlock)}].push_back(cell);
    for_each_block([&](const Place& block, const auto& own) { weigh_support(block, own); });
    // Cells are numbered as they are first seen, so the wanted ones come first.
    surroundings_.resize(std::ranges::count(cells_, true, &Cell::is_wanted));
    for_each_block([&](const Place& block, std::vector<int32_t> own) {
      std::erase_if(own, [&](int32_t cell) { return !cells_[cell].is_wanted; });
      if (own.empty()) return;
      look_around(block, own);
      look_far(block, own);
    });
  }

  void describe(int64_t point, float voxels_high, float* out) const {
    const Cell& cell = cells_[cell_of_[point]];
    const Surroundings& around = surroundings_[cell_of_[point]];
    const auto [x, y, z] = within_cell(point);
    const auto log_height = [=](float height) {
      return std::isfinite(height)
                 ? std::copysign(std::log(1 + std::abs(height) * voxels_high), height)
                 : 0;
    };
    out[kAboveGround] = log_height(z - around.ground.at(x, y));
    out[kAboveSteepGround] = log_height(z - around.steep_ground.at(x, y));
    out[kAboveNeighbours] = log_height(z - around.neighbours.at(x, y));
    for (int i = 0; i < 3; ++i) out[kAboveOpening + i] = log_height(z - around.openings[i]);
    for (int i = 0; i < 2; ++i)
      out[kAboveWideOpening + i] = log_height(z - around.wide_openings[i]);
    out[kAboveCell] = log_height(z - cell.z);
    out[kUnderTop] = log_height(around.top - z);
    out[kGroundSlope] =
        log_height(std::sqrt(square(around.ground.by_x) + square(around.ground.by_y)));
    out[kGroundMisfit] = log_height(4 * around.ground.misfit);
    out[kGroundDistance] = std::log(around.ground.distance);
    out[kSteepness] = log_height(2 * around.steepness);
    out[kSupport] = log_height(cell.support);
    out[kDensity] = std::log(cell.density);
    out[kEnclosed] = around.enclosed.share;
    out[kEnclosed + 1] = log_height(around.enclosed.height);
    out[kWidelyEnclosed] = around.widely_enclosed;
    out[kLevel] = around.level.at(x, y) * width_;
  }

 private:
  static float square(float value) { return value * value; }
  const Coord<int32_t, 4>& at(int32_t cell) const { return index_.coords()[cell]; }

  std::array<float, 3> within_cell(int64_t point) const {
    const Coord<int32_t, 4>& c = at(cell_of_[point]);
    const auto along = [&](int axis) { return (xyz_[3 * point + axis] - origin_[axis]) / width_; };
    return {float(along(0) - c[1]), float(along(1) - c[2]), float(along(2))};
  }

  template <class F>
  void for_each_block(F work) {
    std::vector<const decltype(blocks_)::value_type*> all;
    for (const auto& block : blocks_) all.push_back(&block);
    parallel_tasks(all.size(), [&](int64_t i) { work(all[i]->first, all[i]->second); });
  }

  template <class F>
  void for_each_cell_near(const Place& block, F visit) const {
    for (int64_t x = block[0] - 1; x <= block[0] + 1; ++x)
      for (int64_t y = block[1] - 1; y <= block[1] + 1; ++y)
        if (const auto found = blocks_.find({x, y}); found != blocks_.end())
          for (const int32_t cell : found->second) visit(cell);
  }

  Patch patch_of(const Place& block, const std::vector<int32_t>& own, int margin) const {
    Place low{INT64_MAX, INT64_MAX}, high{INT64_MIN, INT64_MIN};
    for (const int32_t cell : own)
      for (int axis = 0; axis < 2; ++axis) {
        low[axis] = std::min(low[axis], int64_t(at(cell)[1 + axis]) - margin);
        high[axis] = std::max(high[axis], int64_t(at(cell)[1 + axis]) + margin);
      }
    Patch patch{low, Grid<int32_t>(high[0] - low[0] + 1, high[1] - low[1] + 1, -1)};
    for_each_cell_near(block, [&](int32_t cell) {
      const auto& [batch, x, y, z] = at(cell);
      if (x >= low[0] && x <= high[0] && y >= low[1] && y <= high[1])
        patch.cells[patch.place_of(at(cell))] = cell;
    });
    return patch;
  }

  // Low noise is what no two of the nearest cells could join by a gentle slope.
  void weigh_support(const Place& block, const std::vector<int32_t>& own) {
    const Patch patch = patch_of(block, own, kSearch);
    for (const int32_t number : own) {
      Cell& cell = cells_[number];
      const int place = patch.place_of(at(number));
      float lowest[2] = {INFINITY, INFINITY};
      int found = 0, searched = 1, points = cell.points;
      for (const Offset& offset : spiral()) {
        ++searched;
        const int32_t other = patch.cells[place + offset.y * patch.cells.columns + offset.x];
        if (other < 0) continue;
        const float distance = std::sqrt(square(offset.x) + square(offset.y));
        keep_lowest_two(lowest, cells_[other].z - kSlope * distance);
        points += cells_[other].points;
        if (++found == kSupporters) break;
      }
      cell.support = found < 2 ? 0 : cell.z + 0.5f - lowest[1];
      cell.density = float(points) / searched;
    }
  }

  // Through the nearest other cell in each of eight directions, of those that have a height here.
  Plane plane_through(const Patch& patch, const Raster& heights, int place, float otherwise) const {
    const Cell& own = cells_[patch.cells[place]];
    std::array<float, 4> near[8];  // x, y, z and weight
    int count = 0, sectors = 0;
    double total = 0, mean[3] = {};
    for (const Offset& offset : spiral()) {
      const int other = place + offset.y * heights.columns + offset.x;
      if (heights[other] == INFINITY || sectors >> offset.sector & 1) continue;
      const Cell& cell = cells_[patch.cells[other]];
      const float x = offset.x + cell.x, y = offset.y + cell.y;
      const float weight = 1 / (square(x - own.x) + square(y - own.y) + 0.5f);
      near[count++] = {x, y, cell.z - own.z, weight};
      total += weight;
      if ((sectors |= 1 << offset.sector) == 255) break;
    }
    if (!count) return {otherwise};
    for (int i = 0; i < count; ++i)
      for (int axis = 0; axis < 3; ++axis) mean[axis] += near[i][axis] * near[i][3] / total;
    double xx = 0.01, yy = 0.01, xy = 0, xz = 0, yz = 0, zz = 0;  // so cells in a line give a plane
    for (int i = 0; i < count; ++i) {
      const double x = near[i][0] - mean[0], y = near[i][1] - mean[1], z = near[i][2] - mean[2];
      const double share = near[i][3] / total;
      xx += share * x * x, yy += share * y * y, xy += share * x * y;
      xz += share * x * z, yz += share * y * z, zz += share * z * z;
    }
    const double determinant = xx * yy - xy * xy;
    const double by_x = (xz * yy - yz * xy) / determinant, by_y = (yz * xx - xz * xy) / determinant;
    return {float(own.z + mean[2] - by_x * mean[0] - by_y * mean[1]), float(by_x), float(by_y),
            float(std::sqrt(std::max(zz - by_x * xz - by_y * yz, 0.0))),
            float(std::sqrt(count / total))};
  }

  // The mean of the ground nearby, which passes into the widest opening where there is none.
  static Raster level_of(const Raster& ground, const Raster& widest, float base) {
    Raster sums(ground.columns, ground.rows, 0), weights = sums;
    for (int place = 0; place < ground.size(); ++place) {
      const bool is_ground = ground[place] < INFINITY;
      if (!is_ground && widest[place] == INFINITY) continue;
      weights[place] = is_ground ? 1 : 0.001f;
      sums[place] = weights[place] * ((is_ground ? ground : widest)[place] - base);
    }
    sums = summed(summed(sums, 4), 4), weights = summed(summed(weights, 4), 4);
    for (int place = 0; place < sums.size(); ++place)
      sums[place] = base + sums[place] / std::max(weights[place], 1e-9f);
    return sums;
  }

  void look_around(const Place& block, const std::vector<int32_t>& own) {
    const Patch patch = patch_of(block, own, kMargin);
    const int columns = patch.cells.columns;
    Raster floor(columns, patch.cells.rows, INFINITY), depths = floor;
    Raster steepness(columns, floor.rows, 0);
    for (int place = 0; place < floor.size(); ++place)
      if (const int32_t cell = patch.cells[place]; cell >= 0) {
        floor[place] = cells_[cell].is_noise() ? INFINITY : cells_[cell].z;
        depths[place] = -cells_[cell].top;
      }
    depths = eroded(depths, 1);
    const Raster near = eroded(floor, 4);
    std::vector<Raster> openings{floor};
    for (Raster erosion = floor; openings.size() <= kWidestOpening;) {
      const int radius = openings.size();
      openings.push_back(opened(erosion = eroded(erosion, 1), near, radius));
      for (int place = 0; place < floor.size(); ++place) {
        const float lowered = openings[radius - 1][place] - openings[radius][place];
        if (floor[place] < INFINITY)
          steepness[place] = std::max(steepness[place], lowered / radius);
      }
    }
    Raster ground = floor, steep_ground = floor;
    for (int place = 0; place < floor.size(); ++place) {
      if (steepness[place] > kSlope) ground[place] = INFINITY;
      if (steepness[place] > kSteepSlope) steep_ground[place] = INFINITY;
    }
    const Raster level = level_of(ground, openings.back(), cells_[own[0]].z);
    parallel_ranges(own.size(), 1024, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        Surroundings& out = surroundings_[own[i]];
        const int place = patch.place_of(at(own[i]));
        const float widest = openings.back()[place];
        out.ground = plane_through(patch, ground, place, widest);
        out.steep_ground = plane_through(patch, steep_ground, place, widest);
        out.neighbours = plane_through(patch, floor, place, widest);
        const float by_x = (level[place + 1] - level[place - 1]) / 2;
        const float by_y = (level[place + columns] - level[place - columns]) / 2;
        out.level = {level[place] - (by_x + by_y) / 2, by_x, by_y};
        if (widest == INFINITY) out.level = {cells_[own[i]].z};
        out.openings[0] = openings[2][place], out.openings[1] = openings[6][place];
        out.openings[2] = widest, out.steepness = steepness[place], out.top = -depths[place];
        const bool has_height = openings[3][place] < INFINITY;
        out.enclosed = has_height ? enclosure(openings[3], place, kWalk, 1.5f) : Enclosure{};
      }
    });
  }

  void look_far(const Place& block, const std::vector<int32_t>& own) {
    constexpr int kSide = kBlock / kCoarse + 2 * kCoarseWalk;
    const auto place_of = [&](int32_t cell) {
      const int64_t x = floor_div(at(cell)[1] - block[0] * kBlock, kCoarse) + kCoarseWalk;
      const int64_t y = floor_div(at(cell)[2] - block[1] * kBlock, kCoarse) + kCoarseWalk;
      return std::min(x, y) < 0 || std::max(x, y) >= kSide ? -1 : y * kSide + x;
    };
    Raster floor(kSide, kSide, INFINITY), shares = floor;
    for_each_cell_near(block, [&](int32_t cell) {
      if (const int place = place_of(cell); place >= 0 && !cells_[cell].is_noise())
        floor[place] = std::min(floor[place], cells_[cell].z);
    });
    const Raster narrow = opened(eroded(floor, 3), floor, 3),
                 wide = opened(eroded(floor, 7), floor, 7);
    for (const int32_t cell : own) {
      Surroundings& out = surroundings_[cell];
      const int place = place_of(cell);
      if (shares[place] == INFINITY)
        shares[place] =
            floor[place] < INFINITY ? enclosure(floor, place, kCoarseWalk, 2.5f).share : 0;
      out.wide_openings[0] = narrow[place], out.wide_openings[1] = wide[place];
      out.widely_enclosed = shares[place];
    }
  }

  const double* const xyz_;
  const std::array<double, 3> origin_;
  const double width_;
  Uncleared<int32_t> cell_of_;
  const Index<int32_t, 4> index_;
  std::vector<Cell> cells_;
  std::map<Place, std::vector<int32_t>> blocks_;
  std::vector<Surroundings> surroundings_;
};

}  // namespace

void terrain_features(const double* xyz, int64_t count, int64_t wanted,
                      std::array<double, 3> origin, std::array<double, 3> size, float* out) {
  const Terrain terrain(xyz, count, wanted, origin, 2 * size[0]);
  parallel_ranges(wanted, 8192, [&](int64_t begin, int64_t end) {
    for (int64_t point = begin; point < end; ++point)
      terrain.describe(point, 2 * size[0] / size[2], out + point * kTerrainColumns);
  });
}

}  // namespace lattice
