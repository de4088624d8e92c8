// The vector layer: compiler vectors of float32, loaded from and stored to the three feature types.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "kernels/api.h"

#define LATTICE_INLINE inline __attribute__((always_inline))
#define LATTICE_UNROLL _Pragma("GCC unroll 24")
// For the loop around a register tile. On NEON clang would load ahead, and spill sums to make room.
#if defined(__aarch64__)
#define LATTICE_UNROLL_DEPTH _Pragma("GCC unroll 1")
#else
#define LATTICE_UNROLL_DEPTH _Pragma("GCC unroll 2")
#endif

namespace lattice {
namespace {

// Set by the build: floats per register, and registers across a six-row GEMM tile.
constexpr int kLanes = LATTICE_LANES;
constexpr int kTileVectors = LATTICE_TILE_VECTORS;

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};

template <int N>
struct Lanes {
  typedef float Float __attribute__((vector_size(4 * N)));
  typedef int32_t Int __attribute__((vector_size(4 * N)));
  typedef uint32_t Bits __attribute__((vector_size(4 * N)));
  typedef uint16_t Short __attribute__((vector_size(2 * N)));
};
template <int N = kLanes>
using Vec = typename Lanes<N>::Float;
template <int N = kLanes>
using IntVec = typename Lanes<N>::Int;
template <int N = kLanes>
using BitVec = typename Lanes<N>::Bits;
template <int N>
using ShortVec = typename Lanes<N>::Short;

LATTICE_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
LATTICE_INLINE int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
LATTICE_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
LATTICE_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
LATTICE_INLINE bool present(int32_t row, int64_t rows) { return uint32_t(row) < uint32_t(rows); }

// Rows per task for a streaming kernel, so that a task is worth its hand-over.
LATTICE_INLINE int64_t row_grain(int64_t cols) { return greater(1, 32768 / greater(cols, 1)); }

template <class V>
LATTICE_INLINE V read(const void* p) {
  V v;
  memcpy(&v, p, sizeof v);
  return v;
}

template <class V>
LATTICE_INLINE void write(void* p, V v) {
  memcpy(p, &v, sizeof v);
}

template <int N = kLanes>
LATTICE_INLINE Vec<N> splat(float x) {
  return x - Vec<N>{};
}

template <int N>
LATTICE_INLINE BitVec<N> widen(const void* p) {
#if defined(__AVX512F__)
  if constexpr (N == 16) return (BitVec<N>)_mm512_cvtepu16_epi32(read<__m256i>(p));
#endif
#if defined(__AVX2__)
  if constexpr (N == 8) return (BitVec<N>)_mm256_cvtepu16_epi32(read<__m128i>(p));
#endif
  return __builtin_convertvector(read<ShortVec<N>>(p), BitVec<N>);
}

template <int N = kLanes>
LATTICE_INLINE Vec<N> load(const float* p) {
  return read<Vec<N>>(p);
}

template <int N = kLanes>
LATTICE_INLINE Vec<N> load(const BFloat* p) {
  return (Vec<N>)(widen<N>(p) << 16);
}

template <int N = kLanes>
LATTICE_INLINE Vec<N> load(const Half* p) {
#if defined(__AVX512F__)
  if constexpr (N == 16) return _mm512_cvtph_ps(read<__m256i>(p));
#endif
#if defined(__F16C__)
  if constexpr (N == 8) return _mm256_cvtph_ps(read<__m128i>(p));
  if constexpr (N == 4) return _mm_cvtph_ps(_mm_cvtsi64_si128(read<int64_t>(p)));
  if constexpr (N == 1) return Vec<N>{_cvtsh_ss(read<uint16_t>(p))};
#elif defined(__aarch64__)
  Vec<N> converted{};
  for (int i = 0; i < N; ++i) converted[i] = read<__fp16>(p + i);
  return converted;
#endif
  const BitVec<N> bits = widen<N>(p), magnitude = (bits & 0x7fff) << 13;
  const BitVec<N> finite = (BitVec<N>)((Vec<N>)magnitude * 0x1p112f);
  return (Vec<N>)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000)
                                                                                    << 16);
}

template <int N = kLanes>
LATTICE_INLINE void store(float* p, Vec<N> v) {
  write(p, v);
}

template <int N = kLanes>
LATTICE_INLINE void store(BFloat* p, Vec<N> v) {
  const BitVec<N> bits = (BitVec<N>)v, nearest_even = bits + 0x7fff + (bits >> 16 & 1);
  write(p, __builtin_convertvector((v != v ? bits | 0x400000 : nearest_even) >> 16, ShortVec<N>));
}

template <int N = kLanes>
LATTICE_INLINE void store(Half* p, Vec<N> v) {
#if defined(__AVX512F__)
  if constexpr (N == 16) return write(p, _mm512_cvtps_ph(v, 0));
#endif
#if defined(__F16C__)
  if constexpr (N == 8) return write(p, _mm256_cvtps_ph(v, 0));
  if constexpr (N == 4) return write(p, _mm_cvtsi128_si64(_mm_cvtps_ph(v, 0)));
#elif defined(__aarch64__)
  for (int i = 0; i < N; ++i) write(p + i, __fp16(v[i]));
  return;
#endif
  const BitVec<N> bits = (BitVec<N>)v, magnitude = bits & 0x7fffffff;
  // Adding one half lets the float adder round a subnormal result.
  const BitVec<N> subnormal = (BitVec<N>)((Vec<N>)magnitude + 0.5f) - 0x3f000000;
  const BitVec<N> normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const BitVec<N> special = 0x7c00 | ((BitVec<N>)(v != v) & 0x200);
  const BitVec<N> finite = magnitude < 0x38800000 ? subnormal : normal;
  const BitVec<N> half = (magnitude >= 0x47800000 ? special : finite) | (bits >> 16 & 0x8000);
  write(p, __builtin_convertvector(half, ShortVec<N>));
}

template <class T>
LATTICE_INLINE float scalar(const T* p) {
  return load<1>(p)[0];
}

// Bit i says whether rows[i] is present, for eight rows.
LATTICE_INLINE unsigned present_mask(const int32_t* rows, int64_t count) {
#if defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(read<BitVec<8>>(rows) < uint32_t(count)));
#else
  unsigned mask = 0;
  for (int i = 0; i < 8; ++i) mask |= unsigned(present(rows[i], count)) << i;
  return mask;
#endif
}

// Covers `count` channels with body.operator()<lanes>(first channel), widest vectors first.
template <class F>
LATTICE_INLINE void for_lanes(int64_t count, F body, int64_t c = 0) {
  for (; c + kLanes <= count; c += kLanes) body.template operator()<kLanes>(c);
  if constexpr (kLanes > 4)
    for (; c + 4 <= count; c += 4) body.template operator()<4>(c);
  for (; c < count; ++c) body.template operator()<1>(c);
}

// The same with body.operator()<lanes, vectors>, four vectors at a time while they last.
template <class F>
LATTICE_INLINE void for_blocks(int64_t count, F body) {
  int64_t c = 0;
  for (; c + 4 * kLanes <= count; c += 4 * kLanes) body.template operator()<kLanes, 4>(c);
  for_lanes(count, [&]<int N>(int64_t first) { body.template operator()<N, 1>(first); }, c);
}

template <class From, class To>
LATTICE_INLINE void convert(const From* from, To* to, int64_t count) {
  for_lanes(count, [&]<int N>(int64_t c) { store<N>(to + c, load<N>(from + c)); });
}

template <class T>
LATTICE_INLINE void prefetch_row(const T* row, int64_t count) {
  for (int64_t c = 0; c < count; c += 64 / sizeof(T)) __builtin_prefetch(row + c);
}

LATTICE_INLINE int64_t bytes_of(Type type) { return type == Type::f32 ? 4 : 2; }

template <class F>
LATTICE_INLINE void with_type(Type type, F body) {
  if (type == Type::f32) body.template operator()<float>();
  if (type == Type::f16) body.template operator()<Half>();
  if (type == Type::bf16) body.template operator()<BFloat>();
}

// Calls body.operator()<n>() for a run-time n in 1 .. Most.
template <int Most, class F>
LATTICE_INLINE void with_count(int64_t n, F body) {
  if (n >= Most) return body.template operator()<Most>();
  if constexpr (Most > 1) with_count<Most - 1>(n, body);
}

template <class T>
LATTICE_INLINE T* row_of(const Matrix& m, int64_t row) {
  return static_cast<T*>(m.data) + row * m.cols;
}

struct Range {
  int64_t begin, end;
};

LATTICE_INLINE Range edges_of(const Segments& s, int64_t segment) {
  const int64_t end = greater(0, lesser(s.offsets[segment + 1], s.edges));
  return {greater(0, lesser(s.offsets[segment], end)), end};
}

LATTICE_INLINE int64_t segment_grain(const Segments& s, int64_t cols) {
  return row_grain(cols * (1 + s.edges / greater(s.count, 1)));
}

}  // namespace
}  // namespace lattice
