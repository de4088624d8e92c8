// Gather-GEMM: out[o] = epilogue(sum over taps k of weight[:, k, :] x[neighbours[k][o]]).
//
// A task owns a block of output rows, kept in float32 in the L2 cache. For each tap it lists the
// rows that have that neighbour and multiplies them a tile at a time, reading the input in place.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/wide_gemm.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace lattice {
namespace {

template <class T, int kRows, int kVectors>
class GemmPlan {
 public:
  explicit GemmPlan(const GatherGemm& args)
      : a(args),
        depth(a.x.cols / a.groups),
        width(a.out.cols / a.groups),
        padded(round_up(width, kLanes)),
        in_place(kFloat32 && !a.packed.words && a.weight_strides[0] == 1 && padded == width &&
                 a.weight_strides[2] == width && a.out.rows < kFewRows),
        packed(in_place ? 0 : a.groups * a.table.taps * depth * padded * sizeof(float)),
        finisher(a.epilogue, a.out) {
    const Panels<T, kPanel> panels(a);
    const int64_t matrices = in_place ? 0 : a.groups * a.table.taps;
    parallel_ranges(matrices, row_grain(depth * padded), [&](int64_t begin, int64_t end) {
      for (int64_t m = begin; m < end; ++m) {
        const int64_t group = m / a.table.taps, tap = m % a.table.taps;
        panels.pack(group, tap, {0, depth}, {0, padded}, weights(group, tap));
      }
    });
  }

  // The split does not touch the order of any sum, so it may follow the thread count.
  int64_t block_rows() const {
    const int64_t cached = greater(96, lesser(1024, 32768 / padded));
    const int64_t blocks = round_up(ceil_div(a.out.rows, cached), thread_count());
    return greater(48, ceil_div(a.out.rows, blocks));
  }

  void run(Range rows) const {
    const int64_t count = rows.end - rows.begin;
    float* sums = scratch((count + 1) * padded + 2 * kRows * depth);
    for (int64_t group = 0; group < a.groups; ++group) {
      memset(sums, 0, (count + 1) * padded * sizeof(float));
      for (int64_t tap = 0; tap < a.table.taps; ++tap) {
        const Pairs pairs(a.table, tap, a.out.rows, a.x.rows, rows);
        const Step step{pairs, row_of<T>(a.x, 0) + group * depth,
                        in_place ? unpacked(group, tap) : weights(group, tap), sums,
                        sums + (count + 1) * padded};
        int64_t p = 0;
        if (pairs.count) convert_tile(step, 0);
        // A last tile that is not full repeats a row, and adds to a spare one.
        for (; pairs.count - p > kRows / 2; p += kRows) multiply<kRows>(step, p);
        if (p < pairs.count) multiply<kRows / 2>(step, p);
      }
      finisher.store_rows(sums, padded, rows, group * width, width);
    }
  }

 private:
  static constexpr bool kFloat32 = sizeof(T) == sizeof(float);
  static constexpr int kPanel = kVectors * kLanes;
  static constexpr int64_t kFewRows = 4096;

  struct Step {
    const Pairs& pairs;
    const T* x;
    const float* weights;
    float *sums, *converted;
  };

  float* weights(int64_t group, int64_t tap) const {
    return packed.as<float>() + (group * a.table.taps + tap) * depth * padded;
  }

  const float* unpacked(int64_t group, int64_t tap) const {
    return static_cast<const float*>(a.weight) + group * width + tap * a.weight_strides[1];
  }

  // Half-precision rows are widened one tile early, so that no load waits for these stores.
  LATTICE_INLINE void convert_tile(const Step& step, int64_t first) const {
    if constexpr (!kFloat32) {
      const int64_t count = depth;
      const T* from[kRows];
      float* to = step.converted + first % (2 * kRows) * count;
      LATTICE_UNROLL for (int r = 0; r < kRows; ++r) from[r] =
          step.x + step.pairs.source[first + r] * a.x.cols;
      for_lanes(count, [&]<int N>(int64_t c) {
        LATTICE_UNROLL for (int r = 0; r < kRows; ++r)
            store<N>(to + r * count + c, load<N>(from[r] + c));
      });
    }
  }

  template <int R>
  LATTICE_INLINE void multiply(const Step& step, int64_t first) const {
    const float* left[R];
    float* out[R];
    for (int r = 0; r < R; ++r) {
      if constexpr (kFloat32)
        left[r] = step.x + step.pairs.source[first + r] * a.x.cols;
      else
        left[r] = step.converted + (first % (2 * kRows) + r) * depth;
      out[r] = step.sums + step.pairs.local[first + r] * padded;
    }
    if (first + kRows < step.pairs.count) convert_tile(step, first + kRows);
    const int32_t* ahead = step.pairs.source + first + (kFloat32 ? R : 2 * R);
    for (int r = 0; r < R; ++r) prefetch_row(step.x + ahead[r] * a.x.cols, depth);
    for (int64_t column = 0; column < padded; column += kPanel)
      with_count<kVectors>((padded - column) / kLanes, [&]<int V>() {
        multiply_tile<R, V>(left, 1, step.weights + column * (in_place ? 1 : depth),
                            in_place ? width : V * kLanes, depth, out, column);
      });
  }

  const GatherGemm a;
  const int64_t depth, width, padded;
  const bool in_place;  // the weights lie input by input already, and packing would not repay
  const Buffer packed;
  const Finisher<T> finisher;
};

// One channel per group: the vectors run across the groups.
template <class T>
void depthwise(const GatherGemm& a) {
  const int64_t channels = a.groups;
  const Buffer packed(a.table.taps * channels * sizeof(float));
  for (int64_t tap = 0; tap < a.table.taps; ++tap)
    for (int64_t c = 0; c < channels; ++c)
      packed.as<float>()[tap * channels + c] = scalar(
          static_cast<const T*>(a.weight) + c * a.weight_strides[0] + tap * a.weight_strides[1]);
  const Finisher<T> finisher(a.epilogue, a.out);
  const int64_t grain = greater(8, lesser(512, 4096 / channels));
  parallel_ranges(a.out.rows, grain, [&](int64_t begin, int64_t end) {
    float* sums = scratch((end - begin) * channels);
    memset(sums, 0, (end - begin) * channels * sizeof(float));
    for (int64_t tap = 0; tap < a.table.taps; ++tap) {
      const Pairs pairs(a.table, tap, a.out.rows, a.x.rows, {begin, end});
      const float* weight = packed.as<float>() + tap * channels;
      for (int64_t p = 0; p < pairs.count; ++p) {
        const T* x = row_of<T>(a.x, pairs.source[p]);
        float* sum = sums + pairs.local[p] * channels;
        for_lanes(channels, [=]<int N>(int64_t c) {
          store<N>(sum + c, load<N>(sum + c) + load<N>(x + c) * load<N>(weight + c));
        });
      }
    }
    finisher.store_rows(sums, channels, {begin, end}, 0, channels);
  });
}

void gather_gemm(const GatherGemm& a) {
  if (a.out.rows == 0 || a.out.cols == 0) return;
  with_type(a.type, [&]<class T>() {
    if (!a.packed.words && a.groups == a.x.cols && a.groups == a.out.cols) return depthwise<T>(a);
    with_tile(a.out.cols / a.groups, [&]<int R, int V>() {
      if (is_wide(a.x.cols / a.groups, a.out.cols / a.groups))
        return WideGemmPlan<T, R, V>(a).run();
      const GemmPlan<T, R, V> plan(a);
      parallel_ranges(a.out.rows, plan.block_rows(),
                      [&](int64_t begin, int64_t end) { plan.run({begin, end}); });
    });
  });
}

}  // namespace
}  // namespace lattice
