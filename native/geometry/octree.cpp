#include "geometry/octree.h"

#include <cstring>

namespace lattice {
namespace {

constexpr int64_t kGrain = 4096;

// Where a tap of a row finds its source: by which tap of the parent, and in which corner there.
struct Route {
  uint8_t parent_tap, corner;
};

// [corner][tap]
std::vector<Route> routes_for(int axes, std::span<const int> offsets) {
  std::vector<Route> routes;
  for (int corner = 0; corner < 1 << axes; ++corner)
    for (size_t first = 0; first < offsets.size(); first += axes) {
      Route route{};
      for (int axis = 0; axis < axes; ++axis) {
        const int place = (corner >> (axes - 1 - axis) & 1) + offsets[first + axis];
        route.parent_tap = 3 * route.parent_tap + (place >> 1) + 1;
        route.corner = 2 * route.corner + (place & 1);
      }
      routes.push_back(route);
    }
  return routes;
}

constexpr int cube_taps(int axes) { return axes ? 3 * cube_taps(axes - 1) : 1; }

template <int kAxes>
class Refiner {
 public:
  static constexpr int kCube = cube_taps(kAxes);

  // `above` is the parents' [row][kCube] table.
  Refiner(const Halving& halving, const int32_t* above) : halving_(halving), above_(above) {}

  // out[(row - begin) * row_step + tap * tap_step], for a window of kCube taps around the row.
  // Each corner has code of its own, in which every offset is a constant.
  template <int kRowStep, int kTapStep>
  void cube(int64_t begin, int64_t end, int32_t* out) const {
    uint16_t by_corner[1 << kAxes][kBlock];
    int counts[1 << kAxes] = {};
    for (int64_t row = begin; row < end; ++row) {
      const int corner = halving_.corners[row];
      by_corner[corner][counts[corner]++] = row - begin;
    }
    [&]<int... kCorner>(std::integer_sequence<int, kCorner...>) {
      (corner_rows<kCorner, kRowStep, kTapStep>(begin, by_corner[kCorner], counts[kCorner], out),
       ...);
    }(std::make_integer_sequence<int, 1 << kAxes>{});
  }

  // out[tap * kPitch + row - begin], for any window.
  void routed(const std::vector<Route>& routes, int64_t begin, int64_t end, int32_t* out) const {
    const int64_t taps = routes.size() >> kAxes;
    const int32_t* const children = first_children();
    for (int64_t row = begin; row < end; ++row) {
      fetch(row + 8);
      const int32_t* around = above_ + int64_t(halving_.parents[row]) * kCube;
      const Route* own = &routes[halving_.corners[row] * taps];
#pragma GCC unroll 4
      for (int64_t tap = 0; tap < taps; ++tap)
        out[tap * kPitch + row - begin] =
            children[int64_t(around[own[tap].parent_tap]) * (1 << kAxes) + own[tap].corner];
    }
  }

  static constexpr int kBlock = 128, kPitch = kBlock + 16;

 private:
  static constexpr Route route_of(int corner, int tap) {
    Route route{};
    for (int axis = 0; axis < kAxes; ++axis) {
      const int place =
          (corner >> (kAxes - 1 - axis) & 1) + tap / cube_taps(kAxes - 1 - axis) % 3 - 1;
      route.parent_tap = 3 * route.parent_tap + (place >> 1) + 1;
      route.corner = 2 * route.corner + (place & 1);
    }
    return route;
  }

  // The tap in one corner of the cube.
  static constexpr int far_tap(int side) {
    int tap = 0;
    for (int axis = 0; axis < kAxes; ++axis) tap = 3 * tap + 2 * (side >> axis & 1);
    return tap;
  }

  const int32_t* first_children() const { return halving_.children.data() + (1 << kAxes); }

  // GCC drops a call of a function that only prefetches.
  [[gnu::always_inline]] void fetch(int64_t row) const {
    const int32_t* around =
        above_ + int64_t(halving_.parents[std::min(row, halving_.rows() - 1)]) * kCube;
    __builtin_prefetch(around);
    __builtin_prefetch(around + kCube - 1);
  }

  template <int kCorner, int kRowStep, int kTapStep>
  void corner_rows(int64_t begin, const uint16_t* rows, int count, int32_t* __restrict out) const {
    const int32_t* __restrict const children = first_children();
    // The stores below leave room for few loads at a time, so the misses are taken first.
    for (int i = 0; i < count; ++i) {
      fetch(begin + rows[i] + kBlock);
      const int32_t* around = above_ + int64_t(halving_.parents[begin + rows[i]]) * kCube;
      [&]<int... kSide>(std::integer_sequence<int, kSide...>) __attribute__((always_inline)) {
        constexpr int kTaps[] = {route_of(kCorner, far_tap(kSide)).parent_tap...};
        (__builtin_prefetch(children + int64_t(around[kTaps[kSide]]) * (1 << kAxes)), ...);
      }(std::make_integer_sequence<int, 1 << kAxes>{});
    }
    for (int i = 0; i < count; ++i) {
      const int32_t* __restrict around =
          above_ + int64_t(halving_.parents[begin + rows[i]]) * kCube;
      int32_t* __restrict own = out + rows[i] * kRowStep;
      [&]<int... kTap>(std::integer_sequence<int, kTap...>) {
        constexpr Route kRoutes[] = {route_of(kCorner, kTap)...};
        ((own[kTap * kTapStep] = children[int64_t(around[kRoutes[kTap].parent_tap]) * (1 << kAxes) +
                                          kRoutes[kTap].corner]),
         ...);
      }(std::make_integer_sequence<int, kCube>{});
    }
  }

  const Halving& halving_;
  const int32_t* const above_;
};

template <int kAxes>
bool is_cube(std::span<const int> offsets) {
  bool is_same = offsets.size() == kAxes * cube_taps(kAxes);
  for (size_t i = 0; is_same && i < offsets.size(); ++i)
    is_same = offsets[i] == int(i) / kAxes / cube_taps(kAxes - 1 - i % kAxes) % 3 - 1;
  return is_same;
}

template <int kAxes>
void refine(std::span<const Halving* const> halvings, const int32_t* top,
            std::span<const int> offsets, int32_t* table) {
  using Level = Refiner<kAxes>;
  const int64_t top_rows = halvings.back()->parent_count, rows = halvings[0]->rows();
  // The levels in between are kept row by row, so that a parent's neighbours lie together.
  Uncleared<int32_t> above(top_rows * Level::kCube);
  parallel_ranges(top_rows, kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      for (int tap = 0; tap < Level::kCube; ++tap)
        above[row * Level::kCube + tap] = top[tap * top_rows + row];
  });
  for (size_t level = halvings.size() - 1; level > 0; --level) {
    const Level refiner(*halvings[level], above.data());
    Uncleared<int32_t> below(halvings[level]->rows() * Level::kCube);
    parallel_ranges(halvings[level]->rows(), kGrain, [&](int64_t begin, int64_t end) {
      for (; begin < end; begin += Level::kBlock)
        refiner.template cube<Level::kCube, 1>(begin, std::min(begin + Level::kBlock, end),
                                               &below[begin * Level::kCube]);
    });
    above.swap(below);
  }
  const Level refiner(*halvings[0], above.data());
  const std::vector<Route> routes = routes_for(kAxes, offsets);
  const int64_t taps = offsets.size() / kAxes;
  const bool has_own_code = is_cube<kAxes>(offsets);
  parallel_ranges(rows, kGrain, [&](int64_t begin, int64_t end) {
    Uncleared<int32_t> block(taps * Level::kPitch);
    for (; begin < end; begin += Level::kBlock) {
      const int64_t last = std::min(begin + Level::kBlock, end);
      if (has_own_code)
        refiner.template cube<1, Level::kPitch>(begin, last, block.data());
      else
        refiner.routed(routes, begin, last, block.data());
      for (int64_t tap = 0; tap < taps; ++tap)
        std::copy_n(&block[tap * Level::kPitch], last - begin, table + tap * rows + begin);
    }
  });
}

}  // namespace

void link_children(Halving& halving) {
  const int corners = 1 << halving.axes;
  halving.children.resize((halving.parent_count + 1) * corners);
  int32_t* const children = halving.children.data();
  parallel_ranges(halving.children.size(), 16 * kGrain, [=](int64_t begin, int64_t end) {
    std::fill(children + begin, children + end, -1);
  });
  // Two rows write one place only if they are the same, and then fewer places are filled.
  parallel_ranges(halving.rows(), 4 * kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      int32_t* place =
          children + (halving.parents[row] + int64_t{1}) * corners + halving.corners[row];
      __atomic_store_n(place, int32_t(row), __ATOMIC_RELAXED);
    }
  });
  std::atomic<int64_t> filled = 0;
  parallel_ranges(halving.children.size(), 16 * kGrain, [&](int64_t begin, int64_t end) {
    int32_t absent = 0;
    for (int64_t place = begin; place < end; ++place) absent -= children[place] >> 31;
    filled += end - begin - absent;
  });
  halving.has_repeats = filled < halving.rows();
}

void children_table(const Halving& halving, int32_t* table) {
  const int64_t corners = 1 << halving.axes, parents = halving.parent_count;
  const int32_t* const children = halving.children.data() + corners;
  parallel_ranges(parents, kGrain / 4, [=](int64_t begin, int64_t end) {
    for (int64_t corner = 0; corner < corners; ++corner)
      for (int64_t parent = begin; parent < end; ++parent)
        table[corner * parents + parent] = children[parent * corners + corner];
  });
}

void parents_table(const Halving& halving, int32_t* table) {
  const int64_t rows = halving.rows();
  const int32_t* const parents = halving.parents.data();
  const uint8_t* const corners = halving.corners.data();
  const int corner_count = 1 << halving.axes;
  parallel_ranges(rows, kGrain, [=](int64_t begin, int64_t end) {
    for (int corner = 0; corner < corner_count; ++corner) {
      int32_t* __restrict out = table + corner * rows;
      for (int64_t row = begin; row < end; ++row)
        out[row] = parents[row] | -(corners[row] != corner);
    }
  });
}

void parents_in_order(const Halving& halving, const int32_t* order, int32_t* parents) {
  for (int64_t i = 0, count = 0, last = -1; i < halving.rows() && count < halving.parent_count;
       ++i) {
    const int32_t parent = parents[count] = halving.parents[order[i]];
    count += parent != last;
    last = parent;
  }
}

void refined_table(std::span<const Halving* const> halvings, const int32_t* top,
                   std::span<const int> offsets, int32_t* table) {
  constexpr std::array kByAxes = {refine<1>, refine<2>, refine<3>, refine<4>};
  kByAxes[halvings[0]->axes - 1](halvings, top, offsets, table);
}

}  // namespace lattice
