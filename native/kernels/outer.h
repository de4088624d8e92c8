// The weight gradient: out[:, k, :] = sum over output rows o of grad[o] (x) x[neighbours[k][o]].
//
// A task owns a share of the rows and some of the taps, and takes its rows in slabs that stay in
// the cache while each tap visits them. Each (share, tap) has its own accumulator, so the order of
// every sum is fixed by the sizes alone.
#pragma once

#include "kernels/wide_outer.h"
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
        in_place(kFloat32 && a.groups == 1 && inputs >= kLanes && inputs + outputs <= kNarrow),
        size(round_up(a.grad.cols * padded, 16)),
        shares(
            greater(1, lesser(lesser(a.grad.rows / 4096, 32), kMostSums / (a.table.taps * size)))),
        sums(shares * a.table.taps * size * sizeof(float)) {}

  void run() const {
    const int64_t taps = a.table.taps;
    const int64_t wanted = greater(ceil_div(8 * thread_count(), shares), taps * size / kCachedSums);
    const int64_t parts = lesser(taps, wanted), span = ceil_div(a.grad.rows, shares);
    const int64_t slab = greater(256, lesser(Pairs::kMostRows, 65536 / (a.x.cols + a.grad.cols)));
    parallel_tasks(shares * parts, [&](int64_t task) {
      const int64_t share = task / parts, end = lesser((share + 1) * span, a.grad.rows);
      const auto sum_of = [&](int64_t tap) {
        return sums.as<float>() + (share * taps + tap) * size;
      };
      for (int64_t tap = task % parts; tap < taps; tap += parts)
        memset(sum_of(tap), 0, size * sizeof(float));
      for (int64_t first = share * span; first < end; first += slab)
        for (int64_t tap = task % parts; tap < taps; tap += parts) {
          const Pairs pairs(a.table, tap, a.grad.rows, a.x.rows,
                            {first, lesser(first + slab, end)});
          if (depthwise)
            add_products(pairs, sum_of(tap));
          else if (!in_place)
            add_outer_products(pairs, sum_of(tap));
          else if constexpr (kFloat32)
            add_in_place(pairs, sum_of(tap));
        }
    });
    parallel_ranges(a.grad.cols, row_grain(taps * inputs), [&](int64_t begin, int64_t end) {
      for (int64_t o = begin; o < end; ++o)
        for (int64_t tap = 0; tap < taps; ++tap) collect(o, tap);
    });
  }

 private:
  static constexpr bool kFloat32 = sizeof(T) == sizeof(float);
  static constexpr int64_t kNarrow = 192;                               // channels of both sides
  static constexpr int64_t kChunk = 64;                                 // pairs multiplied at once
  static constexpr int64_t kMostSums = 1 << 21, kCachedSums = 1 << 16;  // floats

  void add_products(const Pairs& pairs, float* sum) const {
    for_blocks(a.groups, [&]<int N, int V>(int64_t c) {
      Vec<N> total[V] = {};
      for (int64_t p = 0; p < pairs.count; ++p) {
        const T* x = row_of<T>(a.x, pairs.source[p]) + c;
        const T* grad = row_of<T>(a.grad, pairs.first + pairs.local[p]) + c;
        for (int v = 0; v < V; ++v) total[v] += load<N>(x + v * N) * load<N>(grad + v * N);
      }
      for (int v = 0; v < V; ++v) store<N>(sum + c + v * N, load<N>(sum + c + v * N) + total[v]);
    });
  }

  // Takes as many pairs at once as fill half of the L1 cache, and fetches the next meanwhile.
  void add_in_place(const Pairs& pairs, float* sum) const {
    const int64_t chunk = lesser(kChunk, 4096 / (inputs + outputs));
    const int64_t panels = ceil_div(padded, kVectors * kLanes);
    const float *x[2 * kChunk], *grad[2 * kChunk];
    for (int64_t first = 0; first < pairs.count; first += chunk) {
      const int64_t known = lesser(2 * chunk, pairs.count - first), count = lesser(chunk, known);
      for (int64_t p = 0; p < known; ++p)
        x[p] = x_row(pairs, first + p), grad[p] = grad_row(pairs, first + p);
      int64_t ahead = count, column = 0;
      for (int64_t panel = 0; panel < panels; ++panel)
        with_count<kVectors>(ceil_div((padded - column) / kLanes, panels - panel), [&]<int V>() {
          constexpr int kMostRows = kRows * kVectors / (V > 1 ? V : 2);
          const int64_t tiles = ceil_div(outputs, kMostRows);
          const int64_t pace = ceil_div(chunk, tiles * panels);
          for (int64_t tile = 0, o = 0; tile < tiles; ++tile) {
            for (const int64_t until = lesser(ahead + pace, known); ahead < until; ++ahead)
              prefetch_row(x[ahead], inputs), prefetch_row(grad[ahead], outputs);
            with_count<kMostRows>(ceil_div(outputs - o, tiles - tile), [&]<int R>() {
              multiply_in_place<R, V>(x, grad, count, o, column, sum);
              o += R;
            });
          }
          column += V * kLanes;
        });
    }
  }

  // The last vector of a ragged row is moved back to end with it; `collect` knows.
  template <int R, int V>
  void multiply_in_place(const float* const* x, const float* const* grad, int64_t count,
                         int64_t output, int64_t column, float* sum) const {
    const int64_t last = lesser(column + (V - 1) * kLanes, inputs - kLanes);
    const auto at = [=](int v) { return v == V - 1 ? last : column + v * kLanes; };
    Vec<> total[R][V];
    sum += output * padded;
    LATTICE_UNROLL for (int i = 0; i < R * V; ++i) total[i / V][i % V] = Vec<>{};
    for (int64_t p = 0; p < count; ++p) {
      Vec<> right[V];
      LATTICE_UNROLL for (int v = 0; v < V; ++v) right[v] = load(x[p] + at(v));
      const float* from = grad[p] + output;
      asm("" : "+r"(from));  // or GCC keeps each row's offset apart, and runs out of registers
      LATTICE_UNROLL for (int r = 0; r < R; ++r) {
        const Vec<> left = splat(from[r]);
        LATTICE_UNROLL for (int v = 0; v < V; ++v) total[r][v] += left * right[v];
      }
    }
    const int64_t pitch = padded;
    LATTICE_UNROLL for (int i = 0; i < R * V; ++i) {
      float* to = sum + i / V * pitch + column + i % V * kLanes;
      store(to, load(to) + total[i / V][i % V]);
    }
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

  const T* x_row(const Pairs& pairs, int64_t p) const { return row_of<T>(a.x, pairs.source[p]); }

  const T* grad_row(const Pairs& pairs, int64_t p) const {
    return row_of<T>(a.grad, pairs.first + pairs.local[p]);
  }

  void collect(int64_t output, int64_t tap) const {
    for_lanes(inputs, [&]<int N>(int64_t c) {
      const int64_t shift = in_place && c >= padded - kLanes ? padded - inputs : 0;
      Vec<N> total{};
      for (int64_t share = 0; share < shares; ++share)
        total += load<N>(sums.as<float>() + (share * a.table.taps + tap) * size + output * padded +
                         c + shift);
      store<N>(a.out + (output * a.table.taps + tap) * inputs + c, total);
    });
  }

  const GatherOuter a;
  const bool depthwise;
  const int64_t inputs, outputs, padded;
  const bool in_place;  // for narrow rows, a copy would cost as much as the products
  const int64_t size, shares;
  const Buffer sums;
};

void gather_outer(const GatherOuter& a) {
  if (a.x.cols == 0 || a.grad.cols == 0) return;
  with_type(a.type, [&]<class T>() {
    with_tile(a.x.cols / a.groups, [&]<int R, int V>() {
      if (is_wide(a.x.cols / a.groups, a.grad.cols / a.groups))
        return WideOuterPlan<T, R, V>(a).run();
      OuterPlan<T, R, V>(a).run();
    });
  });
}

}  // namespace
}  // namespace lattice
