// What MLX's steel headers need from Metal's library, beyond what our own kernels do.
#pragma once

#include <metal_stdlib>

#define METAL_FUNC inline __attribute__((always_inline))

typedef unsigned char uint8_t;
typedef unsigned long size_t;

template <class T>
struct Pair {
  T x, y;
  Pair() = default;
  constexpr explicit Pair(T both) : x(both), y(both) {}
  constexpr Pair(T x, T y) : x(x), y(y) {}
  T& operator[](int i) { return i ? y : x; }
  const T& operator[](int i) const { return i ? y : x; }
  Pair operator-(Pair other) const { return {T(x - other.x), T(y - other.y)}; }
  void operator-=(Pair other) { *this = *this - other; }
};
typedef Pair<short> short2;
typedef Pair<int> int2;
typedef Pair<ulong> ulong2;

struct ulong3 {
  ulong3(ulong, ulong, ulong);
};

struct complex64_t {
  complex64_t(float = 0, float = 0);
  float real, imag;
};

namespace metal {

template <class T, int N>
using vec = Pair<T>;

template <bool B>
struct bool_constant {
  static constexpr bool value = B;
};
template <class T>
using is_integral = bool_constant<__is_integral(T)>;
template <class A, class B>
constexpr bool is_same_v = __is_same(A, B);
template <class T>
using remove_cv_t = __remove_cv(T);
template <bool B, class T = void>
struct enable_if {};
template <class T>
struct enable_if<true, T> {
  using type = T;
};
template <bool B, class T = void>
using enable_if_t = typename enable_if<B, T>::type;

inline void simdgroup_barrier(mem_flags) {}

}  // namespace metal

// For the headers of older versions of MLX. Here an address space is no part of a type.
namespace metal {
template <typename T>
using remove_addrspace_t = T;
}
