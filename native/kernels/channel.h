// The two halves of a normalization layer: sums down each channel, and a per-channel affine map.
#pragma once

#include "kernels/simd.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace lattice {
namespace {

template <class T>
void affine_range(const Affine a, int64_t begin, int64_t end) {
  const int64_t channels = a.x.cols;
  const float *centre = a.coefficients, *scale = centre + channels, *shift = scale + channels,
              *residual_scale = shift + channels;
  for (int64_t r = begin; r < end; ++r) {
    const T* x = row_of<T>(a.x, r);
    const T* residual = a.residual ? static_cast<const T*>(a.residual) + r * channels : nullptr;
    for_lanes(channels, [&]<int N>(int64_t c) {
      Vec<N> y = (load<N>(x + c) - load<N>(centre + c)) * load<N>(scale + c) + load<N>(shift + c);
      if (residual) y += load<N>(residual + c) * load<N>(residual_scale + c);
      store<N>(row_of<T>(a.out, r) + c, a.relu ? (y < 0 ? Vec<N>{} : y) : y);
    });
  }
}

void affine(const Affine& a) {
  with_type(a.type, [&]<class T>() {
    parallel_ranges(a.x.rows, row_grain(a.x.cols),
                    [&](int64_t begin, int64_t end) { affine_range<T>(a, begin, end); });
  });
}

template <class T>
void channel_sums_range(const ChannelSums a, int64_t begin, int64_t end, float* out) {
  constexpr int64_t kRows = 16;  // few enough that the walk through memory stays nearly linear
  const int64_t channels = a.a.cols;
  memset(out, 0, 2 * channels * sizeof(float));
  for (int64_t first = begin; first < end; first += kRows)
    for_blocks(channels, [&]<int N, int V>(int64_t c) {
      Vec<N> sum[V] = {}, product[V] = {};
      for (int64_t r = first, last = lesser(first + kRows, end); r < last; ++r)
        for (int v = 0; v < V; ++v) {
          const int64_t at = c + v * N;
          const Vec<N> left = load<N>(row_of<T>(a.a, r) + at) - load<N>(a.centres + at);
          sum[v] += left;
          product[v] +=
              left * (load<N>(row_of<T>(a.b, r) + at) - load<N>(a.centres + channels + at));
        }
      for (int v = 0; v < V; ++v) {
        float* total = out + c + v * N;
        store<N>(total, load<N>(total) + sum[v]);
        store<N>(total + channels, load<N>(total + channels) + product[v]);
      }
    });
}

void channel_sums(const ChannelSums& a) {
  const int64_t grain = 1024, parts = ceil_div(a.a.rows, grain), step = round_up(2 * a.a.cols, 16);
  const Buffer partial(parts * step * sizeof(float));
  with_type(a.type, [&]<class T>() {
    parallel_ranges(a.a.rows, grain, [&](int64_t begin, int64_t end) {
      channel_sums_range<T>(a, begin, end, partial.as<float>() + begin / grain * step);
    });
  });
  for (int64_t c = 0; c < 2 * a.a.cols; ++c) {
    double total = 0;
    for (int64_t part = 0; part < parts; ++part) total += partial.as<float>()[part * step + c];
    a.out[c] = float(total);
  }
}

}  // namespace
}  // namespace lattice
