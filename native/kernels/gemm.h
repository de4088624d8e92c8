// Gather-GEMM: out[o] = epilogue(sum over taps k of weight[:, k, :] x[neighbours[k][o]]).
//
// A task owns a block of output rows, kept in float32 in the L2 cache. For each tap it lists the
// rows that have that neighbour and multiplies them a tile at a time, reading the input in place.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/tile.h"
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
        packed(a.groups * a.table.taps * depth * padded * sizeof(float)),
        finisher(a.epilogue, a.out) {
    const int64_t matrices = a.groups * a.table.taps;
    parallel_ranges(matrices, row_grain(depth * padded), [&](int64_t begin, int64_t end) {
      for (int64_t m = begin; m < end; ++m) pack(m / a.table.taps, m % a.table.taps);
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
    float* sums = scratch(count * padded + kRows * depth);
    for (int64_t group = 0; group < a.groups; ++group) {
      memset(sums, 0, count * padded * sizeof(float));
      for (int64_t tap = 0; tap < a.table.taps; ++tap) {
        const Pairs pairs(a.table, tap, a.out.rows, a.x.rows, rows);
        const Step step{pairs, row_of<T>(a.x, 0) + group * depth, weights(group, tap), sums,
                        sums + count * padded};
        int64_t p = 0;
        for (; p + kRows <= pairs.count; p += kRows) multiply<kRows>(step, p);
        if (p < pairs.count)
          with_count<kRows - 1>(pairs.count - p, [&]<int R>() { multiply<R>(step, p); });
      }
      finisher.store_rows(sums, padded, rows, group * width, width);
    }
  }

 private:
  static constexpr int kPanel = kVectors * kLanes;

  struct Step {
    const Pairs& pairs;
    const T* x;
    const float* weights;
    float *sums, *converted;
  };

  float* weights(int64_t group, int64_t tap) const {
    return packed.as<float>() + (group * a.table.taps + tap) * depth * padded;
  }

  // Panels of kPanel output channels, each stored input channel by input channel.
  void pack(int64_t group, int64_t tap) {
    const int64_t* strides = a.weight_strides;
    const T* from = static_cast<const T*>(a.weight) + group * width * strides[0] + tap * strides[1];
    const int64_t by_output = strides[0], by_input = strides[2];
    for (int64_t column = 0; column < padded; column += kPanel) {
      const int64_t span = lesser(kPanel, padded - column), filled = lesser(span, width - column);
      float* panel = weights(group, tap) + column * depth;
      if (filled < span) memset(panel, 0, span * depth * sizeof(float));
      // The inner loop follows the source's contiguous axis.
      if (by_output == 1)
        for (int64_t i = 0; i < depth; ++i)
          convert(from + column + i * by_input, panel + i * span, filled);
      else
        for (int64_t o = 0; o < filled; ++o)
          for (int64_t i = 0; i < depth; ++i)
            panel[i * span + o] = scalar(from + (column + o) * by_output + i * by_input);
    }
  }

  template <int R>
  LATTICE_INLINE void multiply(const Step& step, int64_t first) const {
    const float* left[R];
    float* out[R];
    for (int r = 0; r < R; ++r) {
      const T* row = step.x + step.pairs.source(first + r) * a.x.cols;
      if constexpr (sizeof(T) == sizeof(float)) {
        left[r] = row;
      } else {
        convert(row, step.converted + r * depth, depth);
        left[r] = step.converted + r * depth;
      }
      out[r] = step.sums + step.pairs.local[first + r] * padded;
    }
    if constexpr (R == kRows)
      for (int64_t p = first + R, last = lesser(p + R, step.pairs.count); p < last; ++p)
        prefetch_row(step.x + step.pairs.source(p) * a.x.cols, depth);
    for (int64_t column = 0; column < padded; column += kPanel)
      with_count<kVectors>((padded - column) / kLanes, [&]<int V>() {
        multiply_tile<R, V>(left, 1, step.weights + column * depth, V * kLanes, depth, out, column);
      });
  }

  const GatherGemm a;
  const int64_t depth, width, padded;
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
        const T* x = row_of<T>(a.x, pairs.source(p));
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
    if (a.groups == a.x.cols && a.groups == a.out.cols) return depthwise<T>(a);
    with_tile(a.out.cols / a.groups, [&]<int R, int V>() {
      const GemmPlan<T, R, V> plan(a);
      parallel_ranges(a.out.rows, plan.block_rows(),
                      [&](int64_t begin, int64_t end) { plan.run({begin, end}); });
    });
  });
}

}  // namespace
}  // namespace lattice
