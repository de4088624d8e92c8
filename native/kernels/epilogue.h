// What follows a product before it is stored: bias, a norm's stored statistics, residual, ReLU.
#pragma once

#include "kernels/simd.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace lattice {
namespace {

template <class T>
class Finisher {
 public:
  Finisher(const Epilogue& epilogue, const Matrix& out)
      : e(epilogue), out(out), gains(e.mean ? out.cols * sizeof(float) : 0) {
    for (int64_t c = 0; e.mean && c < out.cols; ++c)
      gains.as<float>()[c] = e.scale[c] / __builtin_sqrtf(e.var[c] + e.eps);
  }

  // Stores `width` channels of some rows, from channel `first` on; their sums are `pitch` apart.
  template <class From>
  void store_rows(const From* sums, int64_t pitch, Range rows, int64_t first, int64_t width) const {
    const Epilogue by = e;  // a copy, which no store can change
    if (!by.bias && !by.mean && !by.residual && !by.relu) {
      for (int64_t r = rows.begin; r < rows.end; ++r, sums += pitch)
        convert(sums, row_of<T>(out, r) + first, width);
      return;
    }
    const float* gain = gains.as<float>();
    for (int64_t r = rows.begin; r < rows.end; ++r, sums += pitch) {
      T* to = row_of<T>(out, r);
      const T* residual = by.residual ? static_cast<const T*>(by.residual) + r * out.cols : nullptr;
      for_lanes(width, [&]<int N>(int64_t offset) {
        const int64_t c = first + offset;
        Vec<N> y = load<N>(sums + offset);
        if (by.bias) y += load<N>(by.bias + c);
        if (by.mean) y = (y - load<N>(by.mean + c)) * load<N>(gain + c) + load<N>(by.shift + c);
        if (residual) y += load<N>(residual + c);
        store<N>(to + c, by.relu ? (y < 0 ? Vec<N>{} : y) : y);
      });
    }
  }

 private:
  const Epilogue e;
  const Matrix out;
  const Buffer gains;
};

void finish(const Finish& a) {
  with_type(a.type, [&]<class T>() {
    const Finisher<T> finisher(a.epilogue, a.out);
    parallel_ranges(a.x.rows, row_grain(a.x.cols), [&](int64_t begin, int64_t end) {
      finisher.store_rows(row_of<T>(a.x, begin), a.x.cols, {begin, end}, 0, a.x.cols);
    });
  });
}

}  // namespace
}  // namespace lattice
