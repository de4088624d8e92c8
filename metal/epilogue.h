// What follows a product before it is stored: bias, a norm's stored statistics, residual, ReLU.
// Constants: FUSED, which is 0 where only the bias is bound.

// Bits of the size `steps`; mlx_lattice/kernels/backends/metal/channels.py sets them.
constant constexpr int ADD_BIAS = 1, NORMALIZE = 2, ADD_RESIDUAL = 4, RECTIFY = 8;

template <typename E>
struct Epilogue {
  const device float* bias;
  const device float* mean;
  const device float* var;
  const device float* scale;
  const device float* shift;
  const device E* residual;
  float eps;
  int steps;
};

#if FUSED
#define BOUND_EPILOGUE \
  Epilogue<T> { bias, mean, var, scale, shift, residual, as_type<float>(eps), steps }
#else
#define BOUND_EPILOGUE \
  Epilogue<T> { bias, bias, bias, bias, bias, x, 0.0f, steps& ADD_BIAS }
#endif

// The bias and the norm of N columns, as (sum - centre) * gain + shift.
template <int N>
struct Folded {
  float centre[N], gain[N], shift[N];
};

template <int N, typename E>
inline Folded<N> folded_run(Epilogue<E> epilogue, int first, int end) {
  Folded<N> folded;
  const int biased = epilogue.steps & ADD_BIAS ? end : 0;
  const int normed = epilogue.steps & NORMALIZE ? end : 0;
  float bias[N], var[N];
  load_run<N>(bias, Line<float>{epilogue.bias, biased}, first);
  load_run<N>(folded.centre, Line<float>{epilogue.mean, normed}, first);
  load_run<N>(var, Line<float>{epilogue.var, normed}, first);
  load_run<N>(folded.gain, Line<float>{epilogue.scale, normed}, first, 1.0f);
  load_run<N>(folded.shift, Line<float>{epilogue.shift, normed}, first);
  UNROLL for (int j = 0; j < N; ++j) {
    folded.centre[j] -= bias[j];
    if (normed) folded.gain[j] *= precise::rsqrt(var[j] + epilogue.eps);
  }
  return folded;
}

// Finishes N sums and stores them in a row of `columns`, from `first` on and before `end`.
template <int N, typename E>
inline void finish_run(device E* out, thread float* sums, Epilogue<E> epilogue, Folded<N> folded,
                       int row, int columns, int first, int end) {
  float skip[N];
  const int skipped = epilogue.steps & ADD_RESIDUAL ? end : 0;
  load_run<N>(skip, Line<E>{epilogue.residual + at(row, columns, 0), skipped}, first);
  UNROLL for (int j = 0; j < N; ++j) {
    sums[j] -= folded.centre[j];
    if (FUSED) sums[j] = sums[j] * folded.gain[j] + folded.shift[j] + skip[j];
    if ((epilogue.steps & RECTIFY) != 0 && sums[j] < 0.0f) sums[j] = 0.0f;
  }
  store_run<N>(out + at(row, columns, 0), first, end, sums);
}
