// What the two halves of the binding layer share.
#pragma once

#include <nanobind/nanobind.h>

#include <bit>
#include <stdexcept>

#include "mlx/allocator.h"
#include "mlx/array.h"
#include "runtime/interrupt.h"
#include "runtime/memory.h"

namespace lattice {

namespace mx = mlx::core;
namespace nb = nanobind;

void bind_geometry(nb::module_& m);
void bind_kernels(nb::module_& m);

// For a call that runs at once: it gives up the GIL, and ends if a signal handler raises.
class Eager {
  static bool signalled() {
    const nb::gil_scoped_acquire locked;
    return PyErr_CheckSignals() != 0;
  }

  const nb::gil_scoped_release unlocked_;
  Interruptible interruptible_{signalled};
};
using Unlocked = nb::call_guard<Eager>;

inline void require(bool holds, const char* expectation) {
  if (!holds) throw std::invalid_argument(expectation);
}

// Row counts change with every cloud. Rounding sizes up to one of 16 steps per doubling lets MLX's
// buffer pool reuse what it holds; the spare pages are never touched.
inline mx::allocator::Data allocate(size_t bytes) {
  const size_t step = std::max<size_t>(std::bit_floor(bytes) / 16, 1);
  mx::allocator::Data data = mx::allocator::malloc((bytes + step - 1) / step * step);
  if (bytes > 0 && !data.buffer().raw_ptr()) throw std::bad_alloc();
  advise_huge_pages(data.buffer().raw_ptr(), bytes);
  return data;
}

// An evaluated array that belongs to no stream, so any thread may use it.
inline mx::array new_array(mx::Shape shape, mx::Dtype dtype = mx::int32) {
  size_t bytes = mx::size_of(dtype);
  for (const auto extent : shape) bytes *= extent;
  return mx::array(allocate(bytes), std::move(shape), dtype);
}

}  // namespace lattice
