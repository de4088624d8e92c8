// The module _geometry: coordinate sets, tables and plans. It reads NumPy arrays, and needs nothing
// but Python's stable ABI.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bind/host_arrays.h"
#include "geometry/curves.h"
#include "geometry/octree.h"
#include "geometry/plans.h"
#include "geometry/tables.h"
#include "geometry/voxel.h"
#include "geometry/window.h"

namespace lattice {
namespace {

template <size_t N>
using WindowFields = std::array<Axes<N>, 4>;

template <size_t N>
Window<N> window_of(const WindowFields<N>& fields) {
  return {fields[0], fields[1], fields[2], fields[3]};
}

// The index and, for each of `count` inputs, its row there.
template <class F>
auto with_rows(int64_t count, F build) {
  Result<int32_t> rows(count);
  return std::tuple{eagerly([&] { return build(rows.data); }), rows.array};
}

template <class T, class U, size_t N>
void bind_queries(nb::class_<Index<T, N>>& index) {
  index.def(
      "lookup",
      [](const Index<T, N>& self, const Rows<U, N>& queries) {
        Result<int32_t> rows(queries.shape(0));
        eagerly([&] { lookup(self, coords_of<N>(queries.data()), queries.shape(0), rows.data); });
        return rows.array;
      },
      nb::arg().noconvert());
  index.def(
      "neighbours",
      [](const Index<T, N>& self, const Rows<U, N>& coarse, const WindowFields<N>& fields,
         bool symmetric) {
        const Window<N> window = window_of<N>(fields);
        const int64_t count = coarse.shape(0);
        require(!symmetric || count == self.size(), "a symmetric window links a set to itself");
        Result<int32_t> table(window.taps(), count);
        eagerly([&] {
          neighbour_table(self, coords_of<N>(coarse.data()), count, window, symmetric, table.data);
        });
        return table.array;
      },
      nb::arg().noconvert(), nb::arg(), nb::arg());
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
      nb::arg().noconvert());
  m.def(
      "index_parents",
      [](const Rows<T, N>& c, Axes<N> stride) {
        return with_rows(c.shape(0), [&](int32_t* rows) {
          return index_parents(coords_of<N>(c.data()), c.shape(0), stride, rows);
        });
      },
      nb::arg().noconvert(), nb::arg());
  m.def(
      "halve",
      [](const Rows<T, N>& c) {
        Halving halving;
        Index<T, N> parents = halve(coords_of<N>(c.data()), c.shape(0), halving);
        return std::tuple{std::move(parents), std::move(halving)};
      },
      nb::arg().noconvert(), Unlocked());
  m.def(
      "parent_share",
      [](const Rows<T, N>& c) { return parent_share(coords_of<N>(c.data()), c.shape(0)); },
      nb::arg().noconvert(), Unlocked());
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
      nb::arg().noconvert(), nb::arg().none(), nb::arg(), nb::arg());
}

template <size_t N>
void bind_columns(nb::module_& m) {
  bind_index<int32_t, N>(m);
  bind_index<int64_t, N>(m);
  bind_cells<float, N>(m);
  bind_cells<double, N>(m);
}

nb::object inverse(const Rows<int32_t, -1>& table, int64_t sources) {
  Result<int32_t> out(table.shape(0), sources);
  eagerly([&] { invert_table(table.data(), table.shape(0), table.shape(1), sources, out.data); });
  return out.array;
}

nb::tuple groups(const Vector& keys, int64_t count) {
  require(count >= 0 && count < INT32_MAX && keys.size() <= INT32_MAX,
          "an MLX array holds at most 2^31 - 1 rows");
  Result<int32_t> offsets(count + 1);
  eagerly([&] { count_groups(keys.data(), keys.size(), count, offsets.data); });
  Result<int32_t> order(offsets.data[count]);
  eagerly([&] { fill_groups(keys.data(), keys.size(), count, offsets.data, order.data); });
  return nb::make_tuple(offsets.array, order.array);
}

nb::tuple edges(const Rows<int32_t, -1>& table) {
  const int64_t taps = table.shape(0), outputs = table.shape(1);
  Result<int32_t> offsets(outputs + 1);
  eagerly([&] { count_edges(table.data(), taps, outputs, offsets.data); });
  Result<int32_t> sources(offsets.data[outputs]), edge_taps(offsets.data[outputs]);
  eagerly(
      [&] { fill_edges(table.data(), taps, outputs, offsets.data, sources.data, edge_taps.data); });
  return nb::make_tuple(offsets.array, sources.array, edge_taps.array);
}

nb::tuple random_rows(const StreamFields& fields) {
  const RandomStreams streams = streams_of(fields);
  Result<int32_t> offsets(int64_t(streams.count) + 1);
  eagerly([&] { count_connections(streams, offsets.data); });
  Result<int32_t> positions(offsets.data[streams.count]);
  eagerly([&] { list_connections(streams, offsets.data, positions.data); });
  return nb::make_tuple(offsets.array, positions.array);
}

// The codes come as pairs of words, the lower first.
template <bool kSorted>
nb::object along_curve(const Rows<uint32_t, -1>& rows, int depth, int batch_bits, bool hilbert,
                       bool transposed) {
  const Curve curve{.rows = rows.data(),
                    .count = int64_t(rows.shape(0)),
                    .axes = int(rows.shape(1)) - 1,
                    .depth = depth,
                    .batch_bits = batch_bits,
                    .hilbert = hilbert,
                    .transposed = transposed};
  require(curve.axes >= 1 && curve.axes <= 4 && uint32_t(depth) <= 32 &&
              uint32_t(batch_bits) <= 32 && curve.bits() <= (kSorted ? 128 : 64),
          "expected one to four axes, and codes that fit");
  if constexpr (kSorted) {
    Result<int32_t> order(curve.count);
    eagerly([&] { curve_order(curve, order.data); });
    return order.array;
  } else {
    Result<uint32_t> codes(curve.count, 2);
    eagerly([&] { curve_codes(curve, reinterpret_cast<uint64_t*>(codes.data)); });
    return codes.array;
  }
}

nb::object refined(const std::vector<const Halving*>& halvings, const Rows<int32_t, -1>& top,
                   const std::vector<int>& offsets) {
  require(!halvings.empty() && std::ranges::count(halvings, nullptr) == 0,
          "expected some halvings");
  const int axes = halvings[0]->axes;
  const int64_t top_rows = top.shape(1);
  for (size_t level = 0; level < halvings.size(); ++level) {
    const int64_t parents = level + 1 < halvings.size() ? halvings[level + 1]->rows() : top_rows;
    require(halvings[level]->axes == axes && halvings[level]->parent_count == parents,
            "expected each halving to be that of the last one's parents");
  }
  require(top.shape(0) == size_t(std::lround(std::pow(3, axes))) &&
              std::all_of(top.data(), top.data() + top.size(),
                          [=](int32_t row) { return row >= -1 && row < top_rows; }),
          "expected the table of the coarsest set");
  require(offsets.size() % axes == 0 &&
              std::ranges::all_of(offsets, [](int step) { return step >= -2 && step <= 2; }),
          "expected taps at most two cells away");
  Result<int32_t> table(offsets.size() / axes, halvings[0]->rows());
  eagerly([&] { refined_table(halvings, top.data(), offsets, table.data); });
  return table.array;
}

void bind_octree(nb::module_& m) {
  nb::class_<Halving>(m, "Halving")
      .def_ro("has_repeats", &Halving::has_repeats)
      .def("parent_rows",
           [](const Halving& self) {
             Result<int32_t> rows(self.rows());
             std::ranges::copy(self.parents, rows.data);
             return rows.array;
           })
      .def("parents_table",
           [](const Halving& self) {
             Result<int32_t> table(1 << self.axes, self.rows());
             eagerly([&] { parents_table(self, table.data); });
             return table.array;
           })
      .def("parents_in_order",
           [](const Halving& self, const Vector& order) {
             require(int64_t(order.size()) == self.rows() &&
                         std::all_of(order.data(), order.data() + order.size(),
                                     [&](uint32_t row) { return row < self.rows(); }),
                     "expected an order of the rows");
             Result<int32_t> parents(self.parent_count);
             eagerly([&] { parents_in_order(self, order.data(), parents.data); });
             return parents.array;
           })
      .def("children_table", [](const Halving& self) {
        Result<int32_t> table(1 << self.axes, self.parent_count);
        eagerly([&] { children_table(self, table.data); });
        return table.array;
      });
  m.def("refined_table", refined);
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
      .def("sort_rows",
           [](const TapMasks& self) {
             Result<int32_t> order(self.padded_rows());
             Result<uint32_t> masks(self.padded_rows() / TapMasks::kFragment, self.words());
             eagerly([&] { self.sort_rows(order.data, masks.data); });
             return nb::make_tuple(order.array, masks.array);
           })
      .def("list_pairs", [](const TapMasks& self) {
        Result<int32_t> rows(self.tap_starts().back());
        eagerly([&] { self.list_pairs(rows.data); });
        return rows.array;
      });
}

}  // namespace
}  // namespace lattice

NB_MODULE(_geometry, m) {
  using namespace lattice;
  // The signal handler's exception is already set.
  nb::register_exception_translator([](const std::exception_ptr& error, void*) {
    try {
      std::rethrow_exception(error);
    } catch (const Interrupted&) {
    }
  });
  static const LentPool pool{thread_count, run_tasks};
  m.attr("pool") = nb::capsule(&pool);
  m.def("thread_count", thread_count);
  m.def("start_timing_tasks", start_timing_tasks);
  m.def("stop_timing_tasks", stop_timing_tasks);
  m.def("set_thread_count", set_thread_count);
  // The module's attribute keeps the function alive.
  m.def("set_allocator", [m = nb::handle(m)](nb::callable function) {
    m.attr("allocator") = function;
    allocator = function;
  });
  bind_octree(m);
  bind_plans(m);
  bind_points(m);
  bind_columns<4>(m);  // overloads are tried in this order
  bind_columns<5>(m);
  bind_columns<3>(m);
  bind_columns<2>(m);
  m.def("invert_table", inverse);
  m.def("group_by", groups);
  m.def("table_edges", edges);
  m.def("curve_codes", along_curve<false>);
  m.def("curve_order", along_curve<true>);
  m.def("random_rows", random_rows);
}
