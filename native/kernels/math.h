// Functions of whole vectors: sums across lanes, a transpose, and the exponential and its kin.
#pragma once

#include "kernels/simd.h"

namespace lattice {
namespace {

constexpr float kLog2E = 1.44269504f, kLowest = -3.4028234e38f;

// Where either is NaN these give `b`, as the instructions do.
template <class V>
LATTICE_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}
template <class V>
LATTICE_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

LATTICE_INLINE Vec<> magnitude(Vec<> x) { return (Vec<>)((BitVec<>)x & 0x7fffffff); }

LATTICE_INLINE IntVec<> lane_numbers() {
  constexpr int32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<IntVec<>>(kNumbers);
}

// Folds the upper half of the lanes onto the lower until one is left.
template <int N, class F>
LATTICE_INLINE float fold_lanes(Vec<N> v, F combine) {
  if constexpr (N == 16)
    return fold_lanes<8>(combine(__builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7),
                                 __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15)),
                         combine);
  else if constexpr (N == 8)
    return fold_lanes<4>(combine(__builtin_shufflevector(v, v, 0, 1, 2, 3),
                                 __builtin_shufflevector(v, v, 4, 5, 6, 7)),
                         combine);
  else {
    v = combine(v, __builtin_shufflevector(v, v, 2, 3, 0, 1));
    return combine(v, __builtin_shufflevector(v, v, 1, 0, 3, 2))[0];
  }
}

LATTICE_INLINE float sum_of_lanes(Vec<> v) {
  return fold_lanes<kLanes>(v, [](auto a, auto b) { return a + b; });
}

LATTICE_INLINE float max_of_lanes(Vec<> v) {
  return fold_lanes<kLanes>(v, [](auto a, auto b) { return larger(a, b); });
}

// The lanes of a and b in turn, from lane K of each on.
template <int K>
LATTICE_INLINE Vec<> interleave(Vec<> a, Vec<> b) {
#define LATTICE_PAIR(i) K + i, kLanes + K + i
#if LATTICE_LANES == 4
  return __builtin_shufflevector(a, b, LATTICE_PAIR(0), LATTICE_PAIR(1));
#elif LATTICE_LANES == 8
  return __builtin_shufflevector(a, b, LATTICE_PAIR(0), LATTICE_PAIR(1), LATTICE_PAIR(2),
                                 LATTICE_PAIR(3));
#else
  return __builtin_shufflevector(a, b, LATTICE_PAIR(0), LATTICE_PAIR(1), LATTICE_PAIR(2),
                                 LATTICE_PAIR(3), LATTICE_PAIR(4), LATTICE_PAIR(5), LATTICE_PAIR(6),
                                 LATTICE_PAIR(7));
#endif
#undef LATTICE_PAIR
}

// to[c][r] = from[r][c] * factor. Both counts are multiples of kLanes.
void transpose(const float* from, int64_t from_pitch, int64_t rows, int64_t cols, float factor,
               float* to, int64_t to_pitch) {
  for (int64_t r = 0; r < rows; r += kLanes)
    for (int64_t c = 0; c < cols; c += kLanes) {
      Vec<> lines[kLanes], next[kLanes];
      LATTICE_UNROLL for (int i = 0; i < kLanes; ++i) lines[i] =
          load(from + (r + i) * from_pitch + c) * factor;
      LATTICE_UNROLL for (int round = 1; round < kLanes; round *= 2) {
        LATTICE_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
          next[2 * i] = interleave<0>(lines[i], lines[i + kLanes / 2]);
          next[2 * i + 1] = interleave<kLanes / 2>(lines[i], lines[i + kLanes / 2]);
        }
        LATTICE_UNROLL for (int i = 0; i < kLanes; ++i) lines[i] = next[i];
      }
      LATTICE_UNROLL for (int i = 0; i < kLanes; ++i) store(to + (c + i) * to_pitch + r, lines[i]);
    }
}

// The coefficients are in rising powers.
template <class... Rest>
LATTICE_INLINE Vec<> polynomial(Vec<> x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return splat(first);
  else
    return first + x * polynomial(x, rest...);
}

// 2^x for x up to 127, to 1e-7 of the result. Below 2^-125 it is 0, since subnormals are slow.
LATTICE_INLINE Vec<> power_of_two(Vec<> x) {
  const auto of_fraction = [](Vec<> f) {
    return polynomial(f, 1.0f, 0.693146978f, 0.240222421f, 0.0555073375f, 0.00967151322f,
                      0.00132647269f);
  };
#if defined(__AVX512F__)
  const Vec<> whole = _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-125), _CMP_NLT_UQ),
                                of_fraction(x - whole), whole);
#else
  constexpr float kRounder = 0x1.8p23f + 127;  // the sum's low bits are the exponent field
  const Vec<> rounded = x + kRounder;
  const Vec<> y = of_fraction(x - (rounded - kRounder)) * (Vec<>)((BitVec<>)rounded << 23);
  return x < -125 ? Vec<>{} : y;
#endif
}

LATTICE_INLINE Vec<> exponential(Vec<> x) { return power_of_two(x * kLog2E); }

// exp(x) - 1 for x <= 0, accurate near 0 too.
LATTICE_INLINE Vec<> exponential_less_one(Vec<> x) {
  const Vec<> series =
      x * polynomial(x, 1.0f, 1 / 2.0f, 1 / 6.0f, 1 / 24.0f, 1 / 120.0f, 1 / 720.0f, 1 / 5040.0f);
  return x > -0.35f ? series : exponential(x) - 1;
}

// log(1 + x) for x from 0 to 1, by the series of the inverse hyperbolic tangent.
LATTICE_INLINE Vec<> log_of_one_plus(Vec<> x) {
  const Vec<> s = x / (2 + x);
  return s * polynomial(s * s, 2.0f, 2 / 3.0f, 2 / 5.0f, 2 / 7.0f, 2 / 9.0f, 2 / 11.0f, 2 / 13.0f);
}

// The draws of one random stream in each lane; metal/random.h makes the same ones.
struct Draws {
  BitVec<> first_key, second_key;

  static LATTICE_INLINE Draws of(BitVec<> streams, const uint32_t* seed) {
    return {scramble(scramble(streams) ^ seed[0]), scramble(streams * 0x9e3779b9u + seed[1])};
  }

  // The gain where a value stays, and 0 where it is dropped.
  LATTICE_INLINE Vec<> factor(BitVec<> counters, const Dropping& by) const {
    const BitVec<> draw = scramble(scramble(counters + first_key) ^ second_key);
    return draw < by.threshold ? Vec<>{} : splat(by.gain);
  }
};

}  // namespace
}  // namespace lattice
