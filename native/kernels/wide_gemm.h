// Gather-GEMM for weights that outgrow the cache, blocked as a BLAS is.
//
// A task owns many rows and some output channels. It packs the weight a piece at a time, so each
// piece serves all of a tap's pairs from the L2 cache, and no copy of the whole is ever made.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/panels.h"

namespace lattice {
namespace {

template <class T, int kRows, int kVectors>
class WideGemmPlan {
 public:
  explicit WideGemmPlan(const GatherGemm& args)
      : a(args),
        depth(a.x.cols / a.groups),
        width(a.out.cols / a.groups),
        panels(a),
        finisher(a.epilogue, a.out) {}

  // Neither split touches the order of any sum, so both may follow the thread count.
  void run() const {
    const int64_t row_blocks = ceil_div(a.out.rows, Pairs::kMostRows);
    const int64_t rows = ceil_div(a.out.rows, row_blocks), others = row_blocks * a.groups;
    int64_t parts = ceil_div(width, kMostColumns);
    while (others * parts < 8 * thread_count() && others * parts % thread_count() &&
           parts < ceil_div(width, kPanel))
      ++parts;
    const int64_t columns = round_up(ceil_div(width, parts), kPanel);
    parts = ceil_div(width, columns);
    parallel_tasks(others * parts, [&](int64_t task) {
      const int64_t row = task / parts % row_blocks * rows, column = task % parts * columns;
      run_block(task / parts / row_blocks, {row, lesser(row + rows, a.out.rows)},
                {column, lesser(column + columns, round_up(width, kLanes))});
    });
  }

 private:
  static constexpr int kPanel = kVectors * kLanes;
  static constexpr int64_t kMostColumns = 256, kMostDepth = 256;
  static constexpr int64_t kTilePitch = kMostDepth + 16;

  struct Step {
    const Pairs& pairs;
    const T* x;
    int64_t depth, span, pitch;
    float *weights, *sums, *tile;
  };

  void run_block(int64_t group, Range rows, Range columns) const {
    // A pitch that is no power of two spreads a column over the cache's sets.
    const int64_t span = columns.end - columns.begin, pitch = span + 16;
    const int64_t sum_count = (rows.end - rows.begin + 1) * pitch;
    const int64_t stride = round_up(ceil_div(depth, ceil_div(depth, kMostDepth)), 16);
    float* weights = scratch(kMostDepth * span + kRows * kTilePitch + sum_count);
    float *tile = weights + kMostDepth * span, *sums = tile + kRows * kTilePitch;
    memset(sums, 0, sum_count * sizeof(float));
    for (int64_t tap = 0; tap < a.table.taps; ++tap) {
      const Pairs pairs(a.table, tap, a.out.rows, a.x.rows, rows);
      for (int64_t first = 0; pairs.count && first < depth; first += stride) {
        const Range inputs{first, lesser(first + stride, depth)};
        panels.pack(group, tap, inputs, columns, weights);
        const T* x = row_of<T>(a.x, 0) + group * depth + first;
        const Step step{pairs, x, inputs.end - first, span, pitch, weights, sums, tile};
        int64_t p = 0;
        // A last tile that is not full repeats a row, and adds to a spare one.
        for (; pairs.count - p > kRows / 2; p += kRows) multiply<kRows>(step, p);
        if (p < pairs.count) multiply<kRows / 2>(step, p);
      }
    }
    finisher.store_rows(sums, pitch, rows, group * width + columns.begin,
                        lesser(columns.end, width) - columns.begin);
  }

  template <int R>
  void multiply(const Step step, int64_t first) const {
    const float* left[R];
    float* out[R];
    for (int r = 0; r < R; ++r) {
      convert(step.x + step.pairs.source[first + r] * a.x.cols, step.tile + r * kTilePitch,
              step.depth);
      left[r] = step.tile + r * kTilePitch;
      out[r] = step.sums + step.pairs.local[first + r] * step.pitch;
    }
    // The next tile's rows are fetched a few at a time, between the products.
    const int64_t pace = ceil_div(R * kPanel, step.span);
    for (int64_t column = 0, ahead = 0; column < step.span; column += kPanel) {
      for (const int64_t until = lesser(ahead + pace, R); ahead < until; ++ahead)
        prefetch_row(step.x + step.pairs.source[first + R + ahead] * a.x.cols, step.depth);
      with_count<kVectors>((step.span - column) / kLanes, [&]<int V>() {
        for (int r = 0; r < R; ++r) prefetch_row(out[r] + column, V * kLanes);
        multiply_tile<R, V>(left, 1, step.weights + column * step.depth, V * kLanes, step.depth,
                            out, column);
      });
    }
  }

  const GatherGemm a;
  const int64_t depth, width;
  const Panels<T, kPanel> panels;
  const Finisher<T> finisher;
};

}  // namespace
}  // namespace lattice
