// The NumPy arrays that geometry reads, and the copies that it returns.
#pragma once

#include <nanobind/ndarray.h>

#include "bind/eager.h"
#include "geometry/index.h"

namespace lattice {

template <class T, int Columns>
using Rows = nb::ndarray<const T, nb::shape<-1, Columns>, nb::c_contig, nb::device::cpu>;
using Vector = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <size_t N, class T>
const Coord<T, N>* coords_of(const T* rows) {
  return reinterpret_cast<const Coord<T, N>*>(rows);
}

template <class T>
nb::object copy_of(const std::vector<T>& values) {
  Result<T> out(values.size());
  std::copy(values.begin(), values.end(), out.data);
  return out.array;
}

void bind_points(nb::module_& m);

}  // namespace lattice
