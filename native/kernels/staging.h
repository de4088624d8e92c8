// Takes a row-wise kernel's rows through the L1 cache as floats, so that its arithmetic is written
// once for all three types and may run over the end of a row.
#pragma once

#include "kernels/math.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace lattice {
namespace {

void to_floats(Type type, const void* from, int64_t first, int64_t count, float* to) {
  with_type(type, [&]<class T>() { convert(static_cast<const T*>(from) + first, to, count); });
  store(to + count, Vec<>{});
}

void from_floats(Type type, const float* from, int64_t count, void* to, int64_t first) {
  with_type(type, [&]<class T>() { convert(from, static_cast<T*>(to) + first, count); });
}

// A row, or several in a run. `y` may be written up to the end of the last vector.
struct Staged {
  int64_t row, rows, task;
  const float *x, *other;
  float* y;
};

// Calls body(staged) for runs of rows in rising order. `other` and `out` may each be null.
template <class F>
void stage_rows(Type type, const Matrix& x, const void* other, void* out, F body) {
  const int64_t cols = x.cols, grain = row_grain(cols), run = greater(1, 1024 / greater(cols, 1));
  if (cols == 0) return;
  parallel_ranges(x.rows, grain, [&](int64_t begin, int64_t end) {
    if (type == Type::f32 && cols % kLanes == 0 && out) {  // no copy is needed
      const int64_t at = begin * cols;
      return body(Staged{begin, end - begin, begin / grain, row_of<float>(x, begin),
                         static_cast<const float*>(other ? other : x.data) + at,
                         static_cast<float*>(out) + at});
    }
    const int64_t room = round_up(run * cols, 16) + 80;  // 80 more, or the three would share sets
    float *first = scratch(3 * room), *second = first + room, *result = second + room;
    for (int64_t r = begin; r < end; r += run) {
      const int64_t rows = lesser(run, end - r);
      const int64_t bytes = bytes_of(type) * cols;
      prefetch_row(static_cast<const char*>(x.data) + (r + rows) * bytes,
                   lesser(run, end - r - rows) * bytes);
      to_floats(type, x.data, r * cols, rows * cols, first);
      if (other) to_floats(type, other, r * cols, rows * cols, second);
      body(Staged{r, rows, begin / grain, first, second, result});
      if (out) from_floats(type, result, rows * cols, out, r * cols);
    }
  });
}

template <class F>
void stage_each_row(Type type, const Matrix& x, const void* other, void* out, F body) {
  stage_rows(type, x, other, out, [&](const Staged s) __attribute__((flatten)) {
    const F own = body;  // a copy, which no store can change
    for (int64_t r = 0, at = 0, cols = x.cols; r < s.rows; ++r, at += cols)
      own(Staged{s.row + r, 1, s.task, s.x + at, s.other + at, s.y + at});
  });
}

// A value for each channel, readable to the end of its last vector. Null is `fill` throughout.
class PaddedVector {
 public:
  PaddedVector(const float* values, int64_t count, float fill)
      : buffer_(round_up(count, kLanes) * sizeof(float)) {
    for (int64_t c = 0; c < round_up(count, kLanes); ++c)
      buffer_.as<float>()[c] = c >= count ? 0 : values ? values[c] : fill;
  }
  const float* data() const { return buffer_.as<float>(); }

 private:
  const Buffer buffer_;
};

// The sum of term(c), a vector for the channels from c on, over a row of `cols` channels.
template <class F>
LATTICE_INLINE float row_sum(int64_t cols, F term) {
  Vec<> total{};
  int64_t c = 0;
  for (; c + kLanes <= cols; c += kLanes) total += term(c);
  if (c < cols) total += lane_numbers() < int32_t(cols - c) ? term(c) : Vec<>{};
  return sum_of_lanes(total);
}

LATTICE_INLINE float row_max(const float* x, int64_t cols) {
  Vec<> most = splat(-__builtin_inff());
  int64_t c = 0;
  for (; c + kLanes <= cols; c += kLanes) most = larger(load(x + c), most);
  if (c < cols) most = lane_numbers() < int32_t(cols - c) ? larger(load(x + c), most) : most;
  return max_of_lanes(most);
}

template <class F>
LATTICE_INLINE void fill_row(float* y, int64_t cols, F value) {
  for (int64_t c = 0; c < cols; c += kLanes) store(y + c, value(c));
}

}  // namespace
}  // namespace lattice
