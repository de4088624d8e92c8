// Row gather with fill, alone or on both sides of a join.
#pragma once

#include "kernels/simd.h"
#include "runtime/pool.h"

namespace lattice {
namespace {

template <class T>
LATTICE_INLINE const T* side_row(const Side& side, int64_t row) {
  const int32_t source = side.rows ? side.rows[row] : int32_t(row);
  return present(source, side.x.rows) ? row_of<T>(side.x, source) : nullptr;
}

template <class T>
LATTICE_INLINE void copy_side(const Side& side, int64_t row, T* out) {
  const T* source = side_row<T>(side, row);
  for_lanes(side.x.cols, [&]<int N>(int64_t c) {
    if (source)
      memcpy(out + c, source + c, N * sizeof(T));
    else
      store<N>(out + c, splat<N>(side.fill));
  });
}

void gather_rows(const GatherRows& a) {
  with_type(a.type, [&]<class T>() {
    parallel_ranges(a.out.rows, row_grain(a.out.cols), [&](int64_t begin, int64_t end) {
      const Side side = a.side;
      for (int64_t r = begin; r < end; ++r) copy_side(side, r, row_of<T>(a.out, r));
    });
  });
}

template <class V>
LATTICE_INLINE V combine(JoinOp op, V l, V r) {
  switch (op) {
    case JoinOp::add: return l + r;
    case JoinOp::sub: return l - r;
    case JoinOp::mul: return l * r;
    case JoinOp::div: return l / r;
    case JoinOp::maximum: return ((l > r) | (l != l)) ? l : r;
    case JoinOp::minimum: return ((l < r) | (l != l)) ? l : r;
    default: return r > 0 ? l : V{};  // gate: the gradient of ReLU
  }
}

template <class T, JoinOp Op>
void join_range(const JoinRows a, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    T* out = row_of<T>(a.out, row);
    if (a.rhs.rows && row + 8 < end)
      if (const T* ahead = side_row<T>(a.rhs, row + 8)) prefetch_row(ahead, a.rhs.x.cols);
    if constexpr (Op == JoinOp::cat) {
      copy_side(a.lhs, row, out);
      copy_side(a.rhs, row, out + a.lhs.x.cols);
    } else {
      const T *l = side_row<T>(a.lhs, row), *r = side_row<T>(a.rhs, row);
      for_lanes(a.out.cols, [&]<int N>(int64_t c) {
        store<N>(out + c, combine(Op, l ? load<N>(l + c) : splat<N>(a.lhs.fill),
                                  r ? load<N>(r + c) : splat<N>(a.rhs.fill)));
      });
    }
  }
}

void join_rows(const JoinRows& a) {
  void (*range)(JoinRows, int64_t, int64_t) = nullptr;
  with_type(a.type, [&]<class T>() {
    with_count<int(JoinOp::cat) + 1>(int(a.op) + 1,
                                     [&]<int N>() { range = join_range<T, JoinOp(N - 1)>; });
  });
  parallel_ranges(a.out.rows, row_grain(a.out.cols),
                  [&](int64_t begin, int64_t end) { range(a, begin, end); });
}

}  // namespace
}  // namespace lattice
