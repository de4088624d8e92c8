// What the convolution kernels share: the register tile, and the pairs of one tap.
#pragma once

#include "kernels/math.h"

namespace lattice {
namespace {

// Calls body.operator()<rows, vectors>() with the register tile for rows of `width` floats. With
// sixteen registers, 6 x 2 leaves a slow column of single vectors on widths that 4 x 3 divides.
template <class F>
LATTICE_INLINE void with_tile(int64_t width, F body) {
  if constexpr (kTileVectors == 2 && kLanes == 8)
    if (ceil_div(width, kLanes) % 3 == 0) return body.template operator()<4, 3>();
  body.template operator()<6, kTileVectors>();
}

// Whether one tap's weight is too large to be read from the L2 cache for every few rows.
LATTICE_INLINE bool is_wide(int64_t inputs, int64_t outputs) {
  return inputs * outputs > 128 * 128 && lesser(inputs, outputs) >= 32;
}

// c[r][column + j] += sum over k of a[r][k * a_step] * b[k * b_step + j], for R rows and V vectors.
template <int R, int V>
LATTICE_INLINE void multiply_tile(const float* const* a, int64_t a_step, const float* b,
                                  int64_t b_step, int64_t depth, float* const* c, int64_t column) {
  Vec<> sum[R][V];
  LATTICE_UNROLL for (int i = 0; i < R * V; ++i) sum[i / V][i % V] = Vec<>{};
  LATTICE_UNROLL_DEPTH for (int64_t k = 0; k < depth; ++k, b += b_step) {
    Vec<> right[V];
    LATTICE_UNROLL for (int v = 0; v < V; ++v) right[v] = load(b + v * kLanes);
    LATTICE_UNROLL for (int r = 0; r < R; ++r) {
      const Vec<> left = splat(a[r][k * a_step]);
      LATTICE_UNROLL for (int v = 0; v < V; ++v) sum[r][v] += left * right[v];
    }
  }
  LATTICE_UNROLL for (int r = 0; r < R; ++r) {
    float* out = c[r] + column;
    LATTICE_UNROLL for (int v = 0; v < V; ++v)
        store(out + v * kLanes, load(out + v * kLanes) + sum[r][v]);
  }
}

int64_t multiply_add(int64_t rounds) {
  constexpr int kChains = 6 * kTileVectors;
  volatile float unknown = 0.5f;
  const Vec<> factor = splat(unknown), term = splat(unknown);
  Vec<> sums[kChains];
  LATTICE_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = splat(unknown);
  for (int64_t round = 0; round < rounds; ++round)
    LATTICE_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + term;
  LATTICE_UNROLL for (int i = 0; i < kChains; ++i) unknown = sum_of_lanes(sums[i]);
  return 2 * rounds * kChains * kLanes;
}

// For each 8-bit mask, the positions of its set bits.
struct BitPositions {
  uint16_t of[256][8] = {};
  constexpr BitPositions() {
    for (int mask = 0; mask < 256; ++mask)
      for (int bit = 0, n = 0; bit < 8; ++bit)
        if (mask >> bit & 1) of[mask][n++] = bit;
  }
};
constexpr BitPositions kBitPositions;

// The output rows of one range that have a neighbour at one tap. Past `count`, `source` repeats
// the last row and `local` names the row after the range, so that a tile may run over the end.
struct Pairs {
  static constexpr int64_t kMostRows = 2048, kSpare = 24;

  Pairs(const Table& table, int64_t tap, int64_t outputs, int64_t sources, Range rows)
      : first(rows.begin),
        neighbours(table.neighbours ? table.neighbours + tap * outputs + first : nullptr) {
    const int64_t span = rows.end - rows.begin;
    int64_t r = 0, n = 0;
#if defined(__AVX512F__)
    for (; neighbours && r + 16 <= span; r += 16) {
      const __m512i found = _mm512_loadu_si512(neighbours + r);
      const __mmask16 mask = _mm512_cmplt_epu32_mask(found, _mm512_set1_epi32(sources));
      write(source + n, _mm512_maskz_compress_epi32(mask, found));
      write(local + n, _mm512_cvtepi32_epi16(_mm512_maskz_compress_epi32(
                           mask, (__m512i)(lane_numbers() + int32_t(r)))));
      n += __builtin_popcount(mask);
    }
#endif
    const int64_t known = n;
    for (; r + 8 <= span; r += 8) {
      const unsigned mask = neighbours ? present_mask(neighbours + r, sources) : 0xff;
      write(local + n, read<ShortVec<8>>(kBitPositions.of[mask]) + uint16_t(r));
      n += __builtin_popcount(mask);
    }
    for (; r < span; ++r)
      if (!neighbours || present(neighbours[r], sources)) local[n++] = r;
    for (int64_t p = known; p < n; ++p)
      source[p] = neighbours ? neighbours[local[p]] : first + local[p];
    count = n;
    const int32_t last = n ? source[n - 1] : 0;
    for (int i = 0; i < kSpare; ++i) source[n + i] = last, local[n + i] = span;
  }

  int64_t first, count;
  const int32_t* neighbours;
  int32_t source[kMostRows + kSpare];
  uint16_t local[kMostRows + kSpare];  // output row - first
};

}  // namespace
}  // namespace lattice
