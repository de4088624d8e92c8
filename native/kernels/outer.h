// The weight gradient: out[:, k, :] = sum over output rows o of grad[o] (x) x[neighbours[k][o]].
//
// Rows are taken in slabs that stay in the cache while every tap visits them. Each (share, tap)
// has its own accumulator, so the order of every sum is fixed by the sizes alone.
#pragma once

#include "kernels/tile.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace lattice {
namespace {

template <class T, int kRows, int kVectors>
class OuterPlan {
 public:
  explicit OuterPlan(const GatherOuter& args)
      : a(args),
        depthwise(a.groups == a.x.cols && a.groups == a.grad.cols),
        inputs(a.x.cols / a.groups),
        outputs(a.grad.cols / a.groups),
        padded(depthwise ? 1 : round_up(inputs, kLanes)),
        shares(greater(1, lesser(ceil_div(16, a.table.taps), a.grad.rows / Pairs::kMostRows))),
        size(round_up(a.grad.cols * padded, 16)),
        sums(shares * a.table.taps * size * sizeof(float)) {}

  void run() const {
    const int64_t taps = a.table.taps;
    // Thin layers take several blocks per task, or handing tasks over would dominate.
    const int64_t span = Pairs::kMostRows * (size < 4096 && shares == 1 ? 2 : 1);
    for (int64_t slab = 0; slab == 0 || slab < a.grad.rows; slab += shares * span)
      parallel_tasks(shares * taps, [&](int64_t task) {
        float* sum = sums.as<float>() + task * size;
        if (slab == 0) memset(sum, 0, size * sizeof(float));
        const int64_t begin = slab + task / taps * span, end = lesser(begin + span, a.grad.rows);
        for (int64_t first = begin; first < end; first += Pairs::kMostRows) {
          const Range rows{first, lesser(first + Pairs::kMostRows, end)};
          const Pairs pairs(a.table, task % taps, a.grad.rows, a.x.rows, rows);
          depthwise ? add_products(pairs, sum) : add_outer_products(pairs, sum);
        }
      });
    parallel_ranges(a.grad.cols, row_grain(taps * inputs), [&](int64_t begin, int64_t end) {
      for (int64_t o = begin; o < end; ++o)
        for (int64_t tap = 0; tap < taps; ++tap) collect(o, tap);
    });
  }

 private:
  static constexpr int64_t kChunk = 64;  // pairs multiplied at once

  void add_products(const Pairs& pairs, float* sum) const {
    for_blocks(a.groups, [&]<int N, int V>(int64_t c) {
      Vec<N> total[V] = {};
      for (int64_t p = 0; p < pairs.count; ++p) {
        const T* x = row_of<T>(a.x, pairs.source(p)) + c;
        const T* grad = row_of<T>(a.grad, pairs.first + pairs.local[p]) + c;
        for (int v = 0; v < V; ++v) total[v] += load<N>(x + v * N) * load<N>(grad + v * N);
      }
      for (int v = 0; v < V; ++v) store<N>(sum + c + v * N, load<N>(sum + c + v * N) + total[v]);
    });
  }

  // Copies each chunk of pairs side by side. An odd number of cache lines per pair spreads a column
  // over all the cache's sets.
  void add_outer_products(const Pairs& pairs, float* sum) const {
    const int64_t step = (ceil_div(padded + outputs, 16) | 1) * 16;
    float* chunk = scratch(kChunk * step);
    if (padded != inputs) memset(chunk, 0, kChunk * step * sizeof(float));
    for (int64_t first = 0; first < pairs.count; first += kChunk)
      for (int64_t group = 0; group < a.groups; ++group) {
        const int64_t count = lesser(kChunk, pairs.count - first);
        for (int64_t p = 0; p < count; ++p) {
          convert(x_row(pairs, first + p) + group * inputs, chunk + p * step, inputs);
          convert(grad_row(pairs, first + p) + group * outputs, chunk + p * step + padded, outputs);
        }
        int64_t ahead = first + count;
        const int64_t last = lesser(ahead + kChunk, pairs.count);
        const int64_t pace = ceil_div(kChunk * kRows, outputs);
        for (int64_t o = 0, rows; o < outputs; o += rows) {
          // Two tiles of four rows beat one of six and one of two.
          rows = outputs - o == 8 ? 4 : lesser(kRows, outputs - o);
          for (const int64_t until = lesser(ahead + pace, last); ahead < until; ++ahead) {
            prefetch_row(x_row(pairs, ahead) + group * inputs, inputs);
            prefetch_row(grad_row(pairs, ahead) + group * outputs, outputs);
          }
          with_count<kRows>(rows, [&]<int R>() {
            multiply<R>(chunk, step, count, o, sum + (group * outputs + o) * padded, padded);
          });
        }
      }
  }

  template <int R>
  static void multiply(const float* chunk, int64_t step, int64_t count, int64_t output, float* sum,
                       int64_t padded) {
    const float* left[R];
    float* out[R];
    for (int r = 0; r < R; ++r) left[r] = chunk + padded + output + r, out[r] = sum + r * padded;
    for (int64_t column = 0; column < padded; column += kVectors * kLanes)
      with_count<kVectors>((padded - column) / kLanes, [&]<int V>() {
        multiply_tile<R, V>(left, step, chunk + column, step, count, out, column);
      });
  }

  const T* x_row(const Pairs& pairs, int64_t p) const { return row_of<T>(a.x, pairs.source(p)); }

  const T* grad_row(const Pairs& pairs, int64_t p) const {
    return row_of<T>(a.grad, pairs.first + pairs.local[p]);
  }

  void collect(int64_t output, int64_t tap) const {
    for_lanes(inputs, [&]<int N>(int64_t c) {
      Vec<N> total{};
      for (int64_t share = 0; share < shares; ++share)
        total +=
            load<N>(sums.as<float>() + (share * a.table.taps + tap) * size + output * padded + c);
      store<N>(a.out + (output * a.table.taps + tap) * inputs + c, total);
    });
  }

  const GatherOuter a;
  const bool depthwise;
  const int64_t inputs, outputs, padded, shares, size;
  const Buffer sums;
};

void gather_outer(const GatherOuter& a) {
  if (a.x.cols == 0 || a.grad.cols == 0) return;
  with_type(a.type, [&]<class T>() {
    with_tile(a.x.cols / a.groups, [&]<int R, int V>() { OuterPlan<T, R, V>(a).run(); });
  });
}

}  // namespace
}  // namespace lattice
