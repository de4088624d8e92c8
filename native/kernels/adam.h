// One step of AdamW. mlx_lattice/kernels/backends/portable.py states the same in MLX ops.
#pragma once

#include "kernels/simd.h"
#include "runtime/pool.h"

namespace lattice {
namespace {

template <int N>
LATTICE_INLINE Vec<N> root(Vec<N> v) {
#if defined(__AVX512F__)
  if constexpr (N == 16) return _mm512_sqrt_ps(v);
#endif
#if defined(__AVX2__)
  if constexpr (N == 8) return _mm256_sqrt_ps(v);
#endif
  for (int i = 0; i < N; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

void adam_step(const AdamStep& args) {
  parallel_ranges(args.count, row_grain(1), [a = args](int64_t begin, int64_t end) {
    const float kept = a.rates[0], rate = a.rates[1], correction = a.rates[2];
    for_lanes(
        end,
        [&]<int N>(int64_t i) {
          const Vec<N> grad = load<N>(a.grad + i);
          const Vec<N> mean = a.first_decay * load<N>(a.mean + i) + a.first_gain * grad;
          const Vec<N> square =
              a.second_decay * load<N>(a.square + i) + a.second_gain * (grad * grad);
          store<N>(a.new_mean + i, mean), store<N>(a.new_square + i, square);
          store<N>(a.out + i, load<N>(a.values + i) * kept -
                                  rate * mean / (root<N>(square) * correction + a.eps));
        },
        begin);
  });
}

}  // namespace
}  // namespace lattice
