// Searches, sampling, normals and boxes, for the module _geometry.
#include "geometry/points.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>

#include "bind/host_arrays.h"
#include "geometry/boxes.h"
#include "geometry/heights.h"
#include "geometry/matching.h"
#include "geometry/nearest.h"
#include "geometry/surfaces.h"
#include "geometry/terrain.h"

namespace lattice {
namespace {

template <class T, size_t N>
nb::tuple search(const Rows<T, N>& sources, const Rows<T, N>& queries, int32_t most, double reach,
                 int32_t edge_limit) {
  require(most > 0, "expected at least one neighbour");
  const Neighbourhoods found = eagerly([&] {
    return nearest(coords_of<N>(sources.data()), sources.shape(0), coords_of<N>(queries.data()),
                   queries.shape(0), most, reach, edge_limit);
  });
  return nb::make_tuple(copy_of(found.offsets), copy_of(found.rows), copy_of(found.distances));
}

template <size_t N>
nb::tuple search_padded(const Rows<double, N>& sources, const Rows<double, N>& queries,
                        int32_t most, double reach) {
  require(most > 0, "expected at least one neighbour");
  Result<int32_t> rows(queries.shape(0), most);
  Result<float> distances(queries.shape(0), most);
  eagerly([&] {
    nearest_padded(coords_of<N>(sources.data()), sources.shape(0), coords_of<N>(queries.data()),
                   queries.shape(0), most, reach, rows.data, distances.data);
  });
  return nb::make_tuple(rows.array, distances.array);
}

// The offsets are trusted to cover every batch, and to ask none for more rows than it has.
template <size_t N>
nb::object sample(const Rows<double, N>& points, const Vector& offsets) {
  require(offsets.size() > 0, "expected at least one offset");
  Result<int32_t> rows(offsets.data()[offsets.size() - 1]);
  eagerly([&] {
    farthest_points(coords_of<N>(points.data()), points.shape(0), offsets.data(), rows.data);
  });
  return rows.array;
}

nb::object normals(const Rows<double, 4>& points, const Rows<int32_t, -1>& rows) {
  require(std::all_of(rows.data(), rows.data() + rows.size(),
                      [&](int64_t row) { return row < int64_t(points.shape(0)); }),
          "expected rows of the points");
  Result<float> out(rows.shape(0), 3);
  eagerly([&] {
    surface_normals(coords_of<4>(points.data()), rows.data(), rows.shape(0), rows.shape(1),
                    out.data);
  });
  return out.array;
}

nb::object heights(const Rows<double, 3>& xyz, size_t wanted, std::array<double, 3> origin,
                   std::array<double, 3> size, bool finds_terrain) {
  require(wanted > 0 && wanted <= xyz.shape(0), "expected some of the points to be wanted");
  Result<float> out(wanted, finds_terrain ? kTerrainHeights : kFloorHeights);
  eagerly([&] {
    log_heights(xyz.data(), xyz.shape(0), wanted, origin, size, finds_terrain, out.data);
  });
  return out.array;
}

nb::object terrain(const Rows<double, 3>& xyz, size_t wanted, std::array<double, 3> origin,
                   std::array<double, 3> size) {
  require(wanted > 0 && wanted <= xyz.shape(0), "expected some of the points to be wanted");
  Result<float> out(wanted, int(kTerrainColumns));
  eagerly([&] { terrain_features(xyz.data(), xyz.shape(0), wanted, origin, size, out.data); });
  return out.array;
}

nb::object shapes(const Rows<double, 4>& points, double unit, double floor) {
  require(std::all_of(coords_of<4>(points.data()), coords_of<4>(points.data()) + points.shape(0),
                      [](const auto& point) { return point[0] == 0; }),
          "expected one batch");
  Result<float> out(points.shape(0), 2);
  eagerly([&] {
    surface_shapes(coords_of<4>(points.data()), points.shape(0), unit, floor,
                   reinterpret_cast<std::array<float, 2>*>(out.data));
  });
  return out.array;
}

void sift(const Rows<double, -1>& queries, const Rows<double, -1>& sources,
          const Rows<float, -1>& scores, const Rows<double, 1>& offsets, int64_t first_row,
          nb::ndarray<double, nb::shape<-1, -1, 2>, nb::c_contig, nb::device::cpu> best) {
  const size_t count = queries.shape(0);
  require(sources.shape(1) == queries.shape(1), "expected equally many channels");
  require(scores.shape(0) == count && scores.shape(1) == sources.shape(0),
          "expected one score for each pair");
  require(offsets.shape(0) == count && best.shape(0) == count && best.shape(1) > 0,
          "expected an offset and some matches for each query");
  const MatchBlock block{queries.data(),
                         sources.data(),
                         scores.data(),
                         offsets.data(),
                         int64_t(count),
                         int64_t(sources.shape(0)),
                         int64_t(queries.shape(1)),
                         first_row};
  eagerly([&] { sift_matches(block, best.shape(1), reinterpret_cast<Match*>(best.data())); });
}

const RotatedBox* boxes_of(const Rows<double, 7>& rows) {
  return reinterpret_cast<const RotatedBox*>(rows.data());
}

nb::object overlaps(const Rows<double, 7>& a, const Rows<double, 7>& b, bool paired) {
  require(!paired || a.shape(0) == b.shape(0), "expected equally many boxes");
  Result<float> out(a.shape(0), paired ? 1 : b.shape(0));
  eagerly(
      [&] { box_overlaps(boxes_of(a), a.shape(0), boxes_of(b), b.shape(0), paired, out.data); });
  return out.array;
}

nb::object suppress(const Rows<double, 7>& boxes, const Vector& groups, double threshold,
                    int32_t most) {
  require(groups.size() == boxes.shape(0), "expected one group for each box");
  return copy_of(eagerly([&] {
    return unsuppressed(boxes_of(boxes), groups.data(), groups.size(), threshold, most);
  }));
}

template <size_t N>
void bind_searches(nb::module_& m) {
  m.def("nearest", search<int64_t, N>);
  m.def("points_within", search<double, N>);
  m.def("nearest_points", search_padded<N>);
  m.def("farthest_points", sample<N>);
}

}  // namespace

void bind_points(nb::module_& m) {
  bind_searches<4>(m);
  bind_searches<5>(m);
  m.def("surface_normals", normals);
  m.def("log_heights", heights);
  m.def("terrain_features", terrain);
  m.def("surface_shapes", shapes);
  m.def("sift_matches", sift);
  m.def("box_overlaps", overlaps);
  m.def("unsuppressed", suppress);
}

}  // namespace lattice
