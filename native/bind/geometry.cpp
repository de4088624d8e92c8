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
using WindowFields = std::array<Triple, 4>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class T>
const Coord<T>* coords_of(const Rows<T, 4>& rows) {
  return reinterpret_cast<const Coord<T>*>(rows.data());
}

int32_t extent(int64_t size) {
  require(size >= 0 && size <= INT32_MAX, "an MLX array holds at most 2^31 - 1 rows");
  return int32_t(size);
}

Window window_of(const WindowFields& fields) {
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

template <class T, class U>
void bind_queries(nb::class_<Index<T>>& index) {
  index.def(
      "lookup",
      [](const Index<T>& self, const Rows<U, 4>& queries) {
        mx::array rows = new_array({extent(queries.shape(0))});
        lookup(self, coords_of(queries), queries.shape(0), rows.data<int32_t>());
        return rows;
      },
      nb::arg().noconvert(), Unlocked());
  index.def(
      "neighbours",
      [](const Index<T>& self, const Rows<U, 4>& coarse, const WindowFields& fields,
         bool symmetric) {
        const Window window = window_of(fields);
        const int64_t count = coarse.shape(0);
        require(!symmetric || count == self.size(), "a symmetric window links a set to itself");
        mx::array table = new_array({extent(window.taps()), extent(count)});
        neighbour_table(self, coords_of(coarse), count, window, symmetric, table.data<int32_t>());
        return table;
      },
      nb::arg().noconvert(), nb::arg(), nb::arg(), Unlocked());
}

template <class T>
void bind_index(nb::module_& m, const char* name) {
  nb::class_<Index<T>> index(m, name);
  index.def("__len__", &Index<T>::size);
  index.def(
      "coords",
      [](const Index<T>& self) {
        return nb::ndarray<nb::numpy, const T>(self.coords(), {size_t(self.size()), 4});
      },
      nb::rv_policy::reference_internal);
  bind_queries<T, int32_t>(index);
  bind_queries<T, int64_t>(index);
  m.def(
      "index_rows",
      [](const Rows<T, 4>& c) {
        return with_rows(c.shape(0),
                         [&](int32_t* rows) { return index_rows(coords_of(c), c.shape(0), rows); });
      },
      nb::arg().noconvert(), Unlocked());
  m.def(
      "index_parents",
      [](const Rows<T, 4>& c, Triple stride) {
        return with_rows(c.shape(0), [&](int32_t* rows) {
          return index_parents(coords_of(c), c.shape(0), stride, rows);
        });
      },
      nb::arg().noconvert(), nb::arg(), Unlocked());
  m.def(
      "index_reach",
      [](const Rows<T, 4>& c, const WindowFields& fields, bool to_fine) {
        return index_reach(coords_of(c), c.shape(0), window_of(fields), to_fine);
      },
      nb::arg().noconvert(), nb::arg(), nb::arg(), Unlocked());
}

template <class F>
void bind_cells(nb::module_& m) {
  m.def(
      "index_cells",
      [](const Rows<F, 3>& points, const std::optional<Vector>& batches,
         std::array<double, 3> origin, std::array<double, 3> size) {
        require(!batches || batches->size() == points.shape(0),
                "expected one batch index per point");
        return with_rows(points.shape(0), [&](int32_t* rows) {
          return index_cells(points.data(), batches ? batches->data() : nullptr, points.shape(0),
                             origin, size, rows);
        });
      },
      nb::arg().noconvert(), nb::arg().none(), nb::arg(), nb::arg(), Unlocked());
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

std::tuple<mx::array, mx::array, mx::array> search(const Rows<int64_t, 4>& sources,
                                                   const Rows<int64_t, 4>& queries, int32_t most,
                                                   double reach, int32_t edge_limit) {
  require(most > 0, "expected at least one neighbour");
  const Neighbourhoods found = nearest(coords_of(sources), sources.shape(0), coords_of(queries),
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
  bind_index<int32_t>(m, "Index32");
  bind_index<int64_t>(m, "Index64");
  bind_cells<float>(m);
  bind_cells<double>(m);
  m.def("invert_table", inverse, Unlocked());
  m.def("group_by", groups, Unlocked());
  m.def("table_edges", edges, Unlocked());
  m.def("nearest", search, Unlocked());
}

}  // namespace lattice
