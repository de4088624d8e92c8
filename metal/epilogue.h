// What follows a product before it is stored: bias, a norm's stored statistics, residual, ReLU.
// Constants: FUSED, which is 0 where only the bias is bound.

// Bits of the size `steps`; mlx_lattice/kernels/backends/metal/epilogue.py sets them.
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

// Finishes N sums and stores them in a row of `columns`, from `first` on and before `end`.
template <int N, typename E>
inline void finish_run(device E* out, thread float* sums, Epilogue<E> epilogue, int row,
                       int columns, int first, int end) {
  float term[N], var[N], scale[N], shift[N];
  if (epilogue.steps & ADD_BIAS) {
    load_run<N>(term, Line<float>{epilogue.bias, end}, first);
    UNROLL for (int j = 0; j < N; ++j) sums[j] += term[j];
  }
  if (epilogue.steps & NORMALIZE) {
    load_run<N>(term, Line<float>{epilogue.mean, end}, first);
    load_run<N>(var, Line<float>{epilogue.var, end}, first);
    load_run<N>(scale, Line<float>{epilogue.scale, end}, first);
    load_run<N>(shift, Line<float>{epilogue.shift, end}, first);
    UNROLL for (int j = 0; j < N; ++j) sums[j] =
        (sums[j] - term[j]) * (scale[j] * precise::rsqrt(var[j] + epilogue.eps)) + shift[j];
  }
  if (epilogue.steps & ADD_RESIDUAL) {
    load_run<N>(term, Line<E>{epilogue.residual + at(row, columns, 0), end}, first);
    UNROLL for (int j = 0; j < N; ++j) sums[j] += term[j];
  }
  if (epilogue.steps & RECTIFY) {
    UNROLL for (int j = 0; j < N; ++j) sums[j] = sums[j] < 0.0f ? 0.0f : sums[j];
  }
  store_run<N>(out + at(row, columns, 0), first, end, sums);
}
