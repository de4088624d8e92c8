// Geometry runs at once, without the GIL. It reads NumPy arrays and returns evaluated MLX arrays.
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bind/arrays.h"
#include "geometry/nearest.h"
#include "geometry/plans.h"
#include "geometry/tables.h"
#include "geometry/voxel.h"
#include "geometry/window.h"

namespace lattice {
namespace {

template <class T, int Columns>
using Rows = nb::ndarray<const T, nb::shape<-1, Columns>, nb::c_contig, nb::device::cpu>;
using Vector = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <size_t N>
using WindowFields = std::array<Axes<N>, 4>;

template <size_t N, class T>
const Coord<T, N>* coords_of(const T* rows) {
  return reinterpret_cast<const Coord<T, N>*>(rows);
}

int32_t extent(int64_t size) {
  require(size >= 0 && size <= INT32_MAX, "an MLX array holds at most 2^31 - 1 rows");
  return int32_t(size);
}

template <size_t N>
Window<N> window_of(const WindowFields<N>& fields) {
  return {fields[0], fields[1], fields[2], fields[3]};
}

template <class T>
mx::array copy_of(const std::vector<T>& values) {
  mx::array out = new_array({extent(values.size())}, mx::TypeToDtype<T>());
  std::copy(values.begin(), values.end(), out.data<T>());
  return out;
}

// The index and, for each of `count` inputs, its row there.
template <class F>
auto with_rows(int64_t count, F build) {
  mx::array rows = new_array({extent(count)});
  auto index = build(rows.data<int32_t>());
  return std::tuple{std::move(index), rows};
}

template <class T, class U, size_t N>
void bind_queries(nb::class_<Index<T, N>>& index) {
  index.def(
      "lookup",
      [](const Index<T, N>& self, const Rows<U, N>& queries) {
        mx::array rows = new_array({extent(queries.shape(0))});
        lookup(self, coords_of<N>(queries.data()), queries.shape(0), rows.data<int32_t>());
        return rows;
      },
      nb::arg().noconvert(), Unlocked());
  index.def(
      "neighbours",
      [](const Index<T, N>& self, const Rows<U, N>& coarse, const WindowFields<N>& fields,
         bool symmetric) {
        const Window<N> window = window_of<N>(fields);
        const int64_t count = coarse.shape(0);
        require(!symmetric || count == self.size(), "a symmetric window links a set to itself");
        mx::array table = new_array({extent(window.taps()), extent(count)});
        neighbour_table(self, coords_of<N>(coarse.data()), count, window, symmetric,
                        table.data<int32_t>());
        return table;
      },
      nb::arg().noconvert(), nb::arg(), nb::arg(), Unlocked());
}

template <class T, size_t N>
void bind_index(nb::module_& m) {
  const std::string name = "Index" + std::to_string(8 * sizeof(T)) + "x" + std::to_string(N);
  nb::class_<Index<T, N>> index(m, name.c_str());
  index.def("__len__", &Index<T, N>::size);
  index.def(
      "coords",
      [](const Index<T, N>& self) {
        return nb::ndarray<nb::numpy, const T>(self.coords(), {size_t(self.size()), N});
      },
      nb::rv_policy::reference_internal);
  bind_queries<T, int32_t>(index);
  bind_queries<T, int64_t>(index);
  m.def(
      "index_rows",
      [](const Rows<T, N>& c) {
        return with_rows(c.shape(0), [&](int32_t* rows) {
          return index_rows(coords_of<N>(c.data()), c.shape(0), rows);
        });
      },
      nb::arg().noconvert(), Unlocked());
  m.def(
      "index_parents",
      [](const Rows<T, N>& c, Axes<N> stride) {
        return with_rows(c.shape(0), [&](int32_t* rows) {
          return index_parents(coords_of<N>(c.data()), c.shape(0), stride, rows);
        });
      },
      nb::arg().noconvert(), nb::arg(), Unlocked());
  m.def(
      "index_reach",
      [](const Rows<T, N>& c, const WindowFields<N>& fields, bool to_fine) {
        return index_reach(coords_of<N>(c.data()), c.shape(0), window_of<N>(fields), to_fine);
      },
      nb::arg().noconvert(), nb::arg(), nb::arg(), Unlocked());
}

template <class F, size_t N>
void bind_cells(nb::module_& m) {
  m.def(
      "index_cells",
      [](const Rows<F, N - 1>& points, const std::optional<Vector>& batches,
         std::array<double, N - 1> origin, std::array<double, N - 1> size) {
        require(!batches || batches->size() == points.shape(0),
                "expected one batch index per point");
        return with_rows(points.shape(0), [&](int32_t* rows) {
          return index_cells<N>(points.data(), batches ? batches->data() : nullptr, points.shape(0),
                                origin, size, rows);
        });
      },
      nb::arg().noconvert(), nb::arg().none(), nb::arg(), nb::arg(), Unlocked());
}

template <size_t N>
void bind_columns(nb::module_& m) {
  bind_index<int32_t, N>(m);
  bind_index<int64_t, N>(m);
  bind_cells<float, N>(m);
  bind_cells<double, N>(m);
}

mx::array inverse(const Rows<int32_t, -1>& table, int64_t sources) {
  mx::array out = new_array({extent(table.shape(0)), extent(sources)});
  invert_table(table.data(), table.shape(0), table.shape(1), sources, out.data<int32_t>());
  return out;
}

std::tuple<mx::array, mx::array> groups(const Vector& keys, int64_t count) {
  mx::array offsets = new_array({extent(extent(count) + int64_t{1})});
  count_groups(keys.data(), extent(keys.size()), count, offsets.data<int32_t>());
  mx::array order = new_array({offsets.data<int32_t>()[count]});
  fill_groups(keys.data(), keys.size(), count, offsets.data<int32_t>(), order.data<int32_t>());
  return {offsets, order};
}

std::tuple<mx::array, mx::array, mx::array> edges(const Rows<int32_t, -1>& table) {
  const int64_t taps = table.shape(0), outputs = table.shape(1);
  mx::array offsets = new_array({extent(outputs + 1)});
  count_edges(table.data(), taps, outputs, offsets.data<int32_t>());
  const int32_t count = offsets.data<int32_t>()[outputs];
  mx::array sources = new_array({count}), edge_taps = new_array({count});
  fill_edges(table.data(), taps, outputs, offsets.data<int32_t>(), sources.data<int32_t>(),
             edge_taps.data<int32_t>());
  return {offsets, sources, edge_taps};
}

template <size_t N>
std::tuple<mx::array, mx::array, mx::array> search(const Rows<int64_t, N>& sources,
                                                   const Rows<int64_t, N>& queries, int32_t most,
                                                   double reach, int32_t edge_limit) {
  require(most > 0, "expected at least one neighbour");
  const Neighbourhoods found =
      nearest(coords_of<N>(sources.data()), sources.shape(0), coords_of<N>(queries.data()),
              queries.shape(0), most, reach, edge_limit);
  return {copy_of(found.offsets), copy_of(found.rows), copy_of(found.distances)};
}

void bind_plans(nb::module_& m) {
  nb::class_<TapMasks>(m, "TapMasks")
      .def(
          "__init__",
          [](TapMasks* self, const Rows<int32_t, -1>& table) {
            require(table.shape(0) > 0, "expected a table with at least one tap");
            new (self) TapMasks(table.data(), table.shape(0), table.shape(1));
          },
          Unlocked())
      .def("tap_starts", &TapMasks::tap_starts)
      .def(
          "sort_rows",
          [](const TapMasks& self) {
            const int64_t rows = self.padded_rows();
            mx::array order = new_array({extent(rows)});
            mx::array masks =
                new_array({extent(rows / TapMasks::kFragment), extent(self.words())}, mx::uint32);
            self.sort_rows(order.data<int32_t>(), masks.data<uint32_t>());
            return std::tuple{order, masks};
          },
          Unlocked())
      .def(
          "list_pairs",
          [](const TapMasks& self) {
            mx::array rows = new_array({extent(self.tap_starts().back())});
            self.list_pairs(rows.data<int32_t>());
            return rows;
          },
          Unlocked());
}

}  // namespace

void bind_geometry(nb::module_& m) {
  bind_plans(m);
  bind_columns<4>(m);  // overloads are tried in this order
  bind_columns<5>(m);
  bind_columns<3>(m);
  bind_columns<2>(m);
  m.def("invert_table", inverse, Unlocked());
  m.def("group_by", groups, Unlocked());
  m.def("table_edges", edges, Unlocked());
  m.def("nearest", search<4>, Unlocked());
  m.def("nearest", search<5>, Unlocked());
}

}  // namespace lattice
