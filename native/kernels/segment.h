// Reductions over CSR segments, and their transposes.
#pragma once

#include "kernels/simd.h"
#include "runtime/pool.h"

namespace lattice {
namespace {

// Long segments are summed in runs, which keeps float32 rounding from piling up.
constexpr int64_t kRun = 512;

template <class F>
void for_segments(const Segments& segments, int64_t cols, F body) {
  parallel_ranges(segments.count, segment_grain(segments, cols), [&](int64_t begin, int64_t end) {
    for (int64_t s = begin; s < end; ++s) body(s, edges_of(segments, s));
  });
}

// Short segments of narrow rows, such as the points of voxels, would spend their time on missed
// branches. This walks the edges instead, and stores the sum so far at each.
template <class T>
void sum_short_segments(const SegmentSum a, int64_t begin, int64_t end) {
  const int64_t first = a.segments.offsets[begin], count = a.segments.offsets[end] - first;
  const int32_t* const offsets = a.segments.offsets;
  int32_t carries[kRun + 1];
  for (int64_t e = 0; e < count; ++e) carries[e] = -1;
  for (int64_t s = begin; s < end; ++s) carries[offsets[s] - first] = 0;
  for_lanes(a.x.cols, [&]<int N>(int64_t c) {
    Vec<N> sums[kRun + 1], sum{};
    sums[0] = sum;
    for (int64_t e = 0; e < count; ++e) {
      const int32_t row = a.segments.indices[first + e];
      sum = (Vec<N>)((IntVec<N>)sum & carries[e]);
      if (present(row, a.x.rows)) sum += load<N>(row_of<T>(a.x, row) + c);
      sums[e + 1] = sum;
    }
    for (int64_t s = begin; s < end; ++s) {
      const int32_t length = offsets[s + 1] - offsets[s];
      store<N>(row_of<T>(a.out, s) + c, sums[(offsets[s + 1] - first) * (length > 0)] /
                                            float(a.mean ? greater(length, 1) : 1));
    }
  });
}

LATTICE_INLINE bool are_short(const Segments& segments, int64_t begin, int64_t end) {
  const int32_t* const offsets = segments.offsets;
  int disorder = offsets[begin] < 0 || offsets[end] > segments.edges;
  for (int64_t s = begin; s < end; ++s) disorder |= offsets[s] > offsets[s + 1];
  return !disorder && offsets[end] - offsets[begin] <= kRun;
}

template <class T>
LATTICE_INLINE void sum_segment(const SegmentSum& a, int64_t s) {
  const Range edges = edges_of(a.segments, s);
  const float divisor = a.mean ? greater(edges.end - edges.begin, 1) : 1;
  for_blocks(a.x.cols, [&]<int N, int V>(int64_t c) {
    Vec<N> total[V] = {};
    for (int64_t first = edges.begin; first < edges.end; first += kRun) {
      Vec<N> run[V] = {};
      for (int64_t e = first, last = lesser(first + kRun, edges.end); e < last; ++e) {
        const int32_t row = a.segments.indices[e];
        if (!present(row, a.x.rows)) continue;
        const float weight = a.weights ? a.weights[e] : 1.0f;
        for (int v = 0; v < V; ++v) run[v] += weight * load<N>(row_of<T>(a.x, row) + c + v * N);
      }
      for (int v = 0; v < V; ++v) total[v] += run[v];
    }
    for (int v = 0; v < V; ++v) store<N>(row_of<T>(a.out, s) + c + v * N, total[v] / divisor);
  });
}

void segment_sum(const SegmentSum& args) {
  constexpr int64_t kAtOnce = 32;
  with_type(args.type, [&]<class T>() {
    parallel_ranges(args.segments.count, segment_grain(args.segments, args.x.cols),
                    [&](int64_t begin, int64_t end) {
                      const SegmentSum a = args;
                      for (int64_t last; begin < end; begin = last) {
                        last = lesser(begin + kAtOnce, end);
                        if (a.x.cols <= 16 && !a.weights && are_short(a.segments, begin, last))
                          sum_short_segments<T>(a, begin, last);
                        else
                          for (int64_t s = begin; s < last; ++s) sum_segment<T>(a, s);
                      }
                    });
  });
}

// The first of equal values wins, NaN beats everything, and an empty segment gives 0.
void segment_max(const SegmentMax& a) {
  with_type(a.type, [&]<class T>() {
    for_segments(a.segments, a.x.cols, [a](int64_t s, Range edges) {
      for_lanes(a.x.cols, [&]<int N>(int64_t c) {
        Vec<N> best{};
        IntVec<N> winner = IntVec<N>{} - 1;
        for (int64_t e = edges.begin; e < edges.end; ++e) {
          const int32_t row = a.segments.indices[e];
          if (!present(row, a.x.rows)) continue;
          const Vec<N> value = load<N>(row_of<T>(a.x, row) + c);
          const IntVec<N> wins = (winner < 0) | (~(value <= best) & (best == best));
          best = wins ? value : best;
          winner = wins ? IntVec<N>{} + row : winner;
        }
        store<N>(row_of<T>(a.out, s) + c, best);
        write(a.winners + s * a.x.cols + c, winner);
      });
    });
  });
}

void segment_route(const SegmentMax& a) {
  with_type(a.type, [&]<class T>() {
    for_segments(a.segments, a.x.cols, [a](int64_t s, Range edges) {
      for_lanes(a.x.cols, [&]<int N>(int64_t c) {
        Vec<N> total{};
        for (int64_t e = edges.begin; e < edges.end; ++e) {
          const int32_t row = a.segments.indices[e];
          if (!present(row, a.x.rows)) continue;
          const auto winner = read<IntVec<N>>(a.winners + row * a.x.cols + c);
          total += winner == int32_t(s) ? load<N>(row_of<T>(a.x, row) + c) : Vec<N>{};
        }
        store<N>(row_of<T>(a.out, s) + c, total);
      });
    });
  });
}

template <class T>
LATTICE_INLINE float dot(const T* a, const T* b, int64_t count) {
  Vec<> wide{};
  float total = 0;
  int64_t c = 0;
  for (; c + kLanes <= count; c += kLanes) wide += load(a + c) * load(b + c);
  if (c > 0)
    for (int i = 0; i < kLanes; ++i) total += wide[i];
  for (; c < count; ++c) total += scalar(a + c) * scalar(b + c);
  return total;
}

void sampled_dot(const SampledDot& a) {
  with_type(a.type, [&]<class T>() {
    for_segments(a.segments, a.a.cols, [a](int64_t s, Range edges) {
      for (int64_t e = edges.begin; e < edges.end; ++e) {
        const int32_t row = a.segments.indices[e];
        a.out[e] =
            present(row, a.b.rows) ? dot(row_of<T>(a.a, s), row_of<T>(a.b, row), a.a.cols) : 0;
      }
    });
  });
}

}  // namespace
}  // namespace lattice
