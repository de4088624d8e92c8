#include <cmath>
#include <map>

#include "check/check.h"
#include "geometry/boxes.h"
#include "geometry/nearest.h"
#include "geometry/plans.h"
#include "geometry/points.h"
#include "geometry/tables.h"
#include "geometry/voxel.h"
#include "geometry/window.h"

using namespace lattice;

namespace {

template <class T>
void check_tables(T corner) {
  std::vector<Coord<T>> drawn(6000);
  std::map<Coord<int64_t>, int> model;
  for (Coord<T>& c : drawn) {
    c = {T(draw(0, 1)), T(corner - draw(0, 15)), T(draw(0, 15) - corner), T(draw(-9, 9))};
    model.emplace(Coord<int64_t>{c[0], c[1], c[2], c[3]}, model.size());
  }
  std::vector<int32_t> rows(drawn.size());
  const Index<T> index = index_rows(drawn.data(), drawn.size(), rows.data());
  const int64_t n = index.size();
  CHECK(n == int64_t(model.size()));
  for (size_t i = 0; i < drawn.size(); ++i) CHECK(same(index.coords()[rows[i]], drawn[i]));
  const Window<> window{{3, 1, 3}, {1, 1, 1}, {-1, 0, -2}, {1, 1, 2}};
  for (const bool symmetric : {false, true}) {
    std::vector<int32_t> table(9 * n), inverse(9 * n), offsets(n + 1);
    neighbour_table(index, index.coords(), n, window, symmetric, table.data());
    invert_table(table.data(), 9, n, n, inverse.data());
    count_edges(table.data(), 9, n, offsets.data());
    std::vector<int32_t> sources(offsets[n]), taps(offsets[n]);
    fill_edges(table.data(), 9, n, offsets.data(), sources.data(), taps.data());
    for (int64_t row = 0, edge = 0; row < n; ++row)
      for (int tap = 0; tap < 9; ++tap) {
        const Coord<T>& c = index.coords()[row];
        const auto found =
            model.find({c[0], int64_t(c[1]) + (tap / 3 - 1), c[2], c[3] + tap % 3 * 2 - 2});
        const int32_t got = table[tap * n + row];
        CHECK(got == (found == model.end() ? -1 : found->second) &&
              got == inverse[(8 - tap) * n + row]);
        if (got >= 0) CHECK(sources[edge] == got && taps[edge++] == tap);
      }
  }
  bool refused = false;
  try {
    index_reach(index.coords(), n, {{2, 2, 2}, {2, 2, 2}, {0, 0, 0}, {1, 1, 1}}, true);
  } catch (const std::invalid_argument&) {
    refused = true;
  }
  CHECK(refused == (corner > 100));
  CHECK(index_parents(index.coords(), n, {3, 2, 1}, nullptr).size() < n);
}

// Any number of threads gives the rows in first-seen order, and an index that finds them.
void check_bulk(int count, int side) {
  std::vector<Coord<int32_t>> drawn(count);
  std::vector<float> points;
  std::map<Coord<int32_t>, int> model;
  for (Coord<int32_t>& c : drawn) {
    c = {0, draw(-side, side), draw(-side, side), draw(0, 3)};
    model.emplace(c, model.size());
    points.insert(points.end(), {c[1] + 0.5f, c[2] + 0.5f, c[3] + 0.5f});
  }
  const int usual = thread_count();
  std::vector<int32_t> rows(count), found(count);
  for (const int threads : {1, 2, 3})
    for (const int way : {0, 1, 2}) {
      set_thread_count(threads);
      const Index<int32_t> index =
          way == 0 ? index_rows(drawn.data(), count, rows.data())
          : way == 1
              ? index_parents(drawn.data(), count, {1, 1, 1}, rows.data())
              : index_cells(points.data(), nullptr, count, {0, 0, 0}, {1, 1, 1}, rows.data());
      lookup(index, drawn.data(), count, found.data());
      CHECK(index.size() == int64_t(model.size()) && found == rows);
      for (int i = 0; i < count; ++i) CHECK(rows[i] == model[drawn[i]]);
    }
  set_thread_count(usual);
}

// A full block of side 3, in which a site's row is its number in base 3.
template <size_t N>
void check_dimension() {
  Window<N> window;
  window.size.fill(3), window.stride.fill(1), window.start.fill(-1), window.dilation.fill(1);
  const int64_t n = window.taps();
  std::vector<Coord<int32_t, N>> sites(n);
  for (int64_t row = 0; row < n; ++row)
    std::copy_n(window.position(row).begin(), N - 1, sites[row].begin() + 1);
  std::vector<int32_t> table(n * n);
  neighbour_table(index_rows(sites.data(), n, nullptr), sites.data(), n, window, true,
                  table.data());
  for (int64_t tap = 0; tap < n; ++tap) CHECK(table[tap * n + n / 2] == tap);
  CHECK(index_reach(sites.data(), n, window, true).size() == std::pow(5, N - 1));
}

void check_plans(int taps, int rows) {
  std::vector<int32_t> table(taps * rows), pairs;
  for (int i = 0; i < taps * rows; ++i)
    if ((table[i] = draw(0, 9) ? -1 : draw(0, 99)) >= 0) pairs.push_back(i % rows);
  const TapMasks plan(table.data(), taps, rows);
  std::vector<int32_t> order(plan.padded_rows()), listed(plan.tap_starts().back());
  std::vector<uint32_t> masks(order.size() / 8 * plan.words()), wanted(masks.size());
  plan.list_pairs(listed.data());
  plan.sort_rows(order.data(), masks.data());
  for (int i = 0; i < rows; ++i)
    for (int tap = 0; tap < taps; ++tap)
      wanted[i / 8 * plan.words() + tap / 32] |= uint32_t(table[tap * rows + order[i]] >= 0)
                                                 << tap % 32;
  CHECK(listed == pairs && masks == wanted);
  std::sort(order.begin(), order.begin() + rows);
  for (int i = 0; i < int(order.size()); ++i) CHECK(order[i] == (i < rows ? i : -1));
}

void check_points() {
  std::vector<float> points(3 * 9001);
  for (float& value : points) value = draw(-40, 40) * 0.05f;
  std::vector<int32_t> rows(9001);
  const auto index =
      index_cells(points.data(), nullptr, 9001, {0.1, 0, 0}, {0.7, 1, 2}, rows.data());
  for (int i = 0; i < 9001; ++i)
    CHECK(index.coords()[rows[i]][1] == std::floor((points[3 * i] - 0.1f) / 0.7f));
  std::vector<int32_t> offsets(index.size() + 1), order(9001);
  count_groups(rows.data(), 9001, index.size(), offsets.data());
  fill_groups(rows.data(), 9001, index.size(), offsets.data(), order.data());
  for (int i = 0; i < 9001; ++i)
    CHECK(offsets[rows[order[i]]] <= i && i < offsets[rows[order[i]] + 1]);

  std::vector<Coord<int64_t>> sites(9000);
  for (auto& c : sites) c = {0, draw(-30, 30), draw(-30, 30), draw(0, 3)};
  for (int i = 1; i < 9000; i += 5) sites[i] = sites[1];
  for (const int most : {3, 100}) {
    const Neighbourhoods found = nearest(sites.data(), 9000, sites.data(), 20, most, 1e9, 1 << 20);
    for (int q = 0; q < 20; ++q) {
      std::vector<Neighbour> all;
      for (int i = 0; i < 9000; ++i) {
        all.push_back({0, i});
        for (int a = 1; a < 4; ++a)
          all[i].distance += (sites[i][a] - sites[q][a]) * (sites[i][a] - sites[q][a]);
      }
      std::partial_sort(all.begin(), all.begin() + most, all.end());
      for (int k = 0; k < most; ++k) CHECK(found.rows[found.offsets[q] + k] == all[k].row);
    }
  }
}

void check_float_points() {
  constexpr int kCount = 9000, kMost = 5, kSamples = 60;
  std::vector<Coord<double>> points(kCount);
  for (auto& p : points) p = {0, draw(0, 40) / 4.0, 6e6 + draw(0, 40) / 4.0, 2};
  const auto between = [&](int a, int b) {
    const double x = points[a][1] - points[b][1], y = points[a][2] - points[b][2];
    return x * x + y * y;
  };
  std::vector<int32_t> rows(kCount * kMost);
  std::vector<float> distances(rows.size()), normals(3 * kCount);
  nearest_padded(points.data(), kCount, points.data(), kCount, kMost, INFINITY, rows.data(),
                 distances.data());
  for (int q = 0; q < kCount; q += 300) {
    std::vector<Neighbour> all;
    for (int i = 0; i < kCount; ++i) all.push_back({between(i, q), i});
    std::partial_sort(all.begin(), all.begin() + kMost, all.end());
    for (int k = 0; k < kMost; ++k) CHECK(rows[q * kMost + k] == all[k].row);
  }
  surface_normals(points.data(), rows.data(), kCount, kMost, normals.data());
  for (int q = 0; q < kCount; ++q) CHECK(std::abs(normals[3 * q + 2]) > 0.999);

  const int32_t offsets[] = {0, kSamples};
  farthest_points(points.data(), kCount, offsets, rows.data());
  std::vector<double> least(kCount, INFINITY);
  for (int s = 0; s < kSamples; ++s) {
    CHECK(rows[s] == std::max_element(least.begin(), least.end()) - least.begin());
    for (int i = 0; i < kCount; ++i) least[i] = std::min(least[i], between(i, rows[s]));
  }

  const RotatedBox boxes[] = {{0, 0, 0, 4, 2, 1, 0}, {0, 0, 0, 4, 2, 1, M_PI / 2}};
  const int32_t groups[] = {0, 0};
  float overlaps[4];
  box_overlaps(boxes, 2, boxes, 2, false, overlaps);
  CHECK(std::abs(overlaps[0] - 1) < 1e-6 && std::abs(overlaps[1] - 1.0 / 3) < 1e-6);
  CHECK(unsuppressed(boxes, groups, 2, 0.3, 9).size() == 1);
}

}  // namespace

void check_geometry() {
  check_bulk(16384, 1 << 20), check_bulk(32768, 90), check_bulk(20000, 5);
  check_tables<int32_t>(7);
  check_tables<int32_t>(INT32_MAX);
  check_tables<int64_t>(INT64_MAX - 1);
  for (const int rows : {0, 1, 2500}) check_plans(70, rows);
  check_plans(3, 50001);
  check_dimension<2>(), check_dimension<3>(), check_dimension<5>();
  check_points();
  check_float_points();
}
