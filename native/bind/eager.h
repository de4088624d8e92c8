// How a geometry call runs: at once, without the GIL, into arrays that Python allocates.
#pragma once

#include "bind/shared.h"
#include "runtime/interrupt.h"

namespace lattice {

// While one lives the GIL is given up, and the work ends if a signal handler raises.
class Eager {
  static bool signalled() {
    const nb::gil_scoped_acquire locked;
    return PyErr_CheckSignals() != 0;
  }

  const nb::gil_scoped_release unlocked_;
  Interruptible interruptible_{signalled};
};
using Unlocked = nb::call_guard<Eager>;

template <class F>
auto eagerly(F work) {
  const Eager eager;
  return work();
}

// allocator(shape, type name) returns a contiguous array that has the buffer protocol.
inline nb::handle allocator;

// An array to fill and return. Make and destroy it with the GIL held.
template <class T>
struct Result {
  nb::object array;
  T* data;

  template <class... Extents>
  explicit Result(Extents... shape) {
    require(((int64_t(shape) >= 0 && int64_t(shape) <= INT32_MAX) && ...),
            "an MLX array holds at most 2^31 - 1 rows");
    require(allocator.is_valid(), "expected set_allocator to have been called");
    const char* type = std::is_same_v<T, float> ? "float32"
                       : std::is_signed_v<T>    ? "int32"
                                                : "uint32";
    static_assert(sizeof(T) == 4);
    array = allocator(nb::make_tuple(shape...), type);
    Py_buffer view;
    if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_RECORDS)) throw nb::python_error();
    data = static_cast<T*>(view.buf);
    const bool fits = view.len == Py_ssize_t((sizeof(T) * ... * size_t(shape)));
    PyBuffer_Release(&view);
    require(fits, "the allocator returned an array of another size");
  }
};

}  // namespace lattice
