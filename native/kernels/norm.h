// Batch normalization and its gradient: channel sums, a little arithmetic, then an affine map.
// mlx_lattice/kernels/backends/norm.py states the same in MLX ops.
#pragma once

#include "kernels/channel.h"

namespace lattice {
namespace {

// The per-channel vectors of one layer: two centres, two sums and the four coefficients.
class Channels {
 public:
  explicit Channels(int64_t count) : count(count), space(8 * count * sizeof(float)) {
    memset(centres(), 0, 8 * count * sizeof(float));
  }

  float* centres() const { return space.as<float>(); }
  float* sums() const { return centres() + 2 * count; }
  float* coefficients() const { return centres() + 4 * count; }

  void set(int64_t c, float centre, float scale, float shift, float residual_scale) const {
    const float values[] = {centre, scale, shift, residual_scale};
    for (int i = 0; i < 4; ++i) coefficients()[i * count + c] = values[i];
  }

 private:
  const int64_t count;
  const Buffer space;
};

void normalize(const Normalize& a) {
  const int64_t channels = a.x.cols, rows = a.x.rows, stride = greater(1, rows / 32);
  const Channels by(channels);
  float *near = by.centres(), *sums = by.sums();
  with_type(a.type, [&]<class T>() {
    const float sampled = ceil_div(rows, stride);
    for (int64_t r = 0; r < rows; r += stride)
      for (int64_t c = 0; c < channels; ++c) near[c] += scalar(row_of<T>(a.x, r) + c) / sampled;
  });
  memcpy(near + channels, near, channels * sizeof(float));
  channel_sums({a.type, a.x, a.x, near, sums});
  for (int64_t c = 0; c < channels; ++c) {
    const float count = greater(rows, 1), first = sums[c] / count;
    const float spread = sums[channels + c] / count - first * first;
    const float mean = near[c] + first, var = spread < 0 ? 0 : spread;
    a.moments[c] = mean, a.moments[channels + c] = var;
    a.moved_mean[c] = a.running_mean[c] + a.momentum * (mean - a.running_mean[c]);
    a.moved_var[c] = a.running_var[c] + a.momentum * (var - a.running_var[c]);
    by.set(c, mean, a.scale[c] / __builtin_sqrtf(var + a.eps), a.shift[c], 1);
  }
  affine({a.type, a.x, a.residual, by.coefficients(), a.relu, a.out});
}

void normalize_gradient(const NormalizeGradient& a) {
  const int64_t channels = a.x.cols;
  const Channels by(channels);
  const float *mean = a.moments, *var = mean + channels;
  for (int64_t c = 0; c < channels; ++c) by.centres()[channels + c] = mean[c];
  channel_sums({a.type, a.grad, a.x, by.centres(), by.sums()});
  for (int64_t c = 0; c < channels; ++c) {
    const float count = greater(a.x.rows, 1), inverse = 1 / __builtin_sqrtf(var[c] + a.eps);
    const float gain = a.scale[c] * inverse;
    a.by_shift[c] = by.sums()[c];
    a.by_scale[c] = by.sums()[channels + c] * inverse;
    by.set(c, mean[c], -gain * inverse * a.by_scale[c] / count, -gain * a.by_shift[c] / count,
           gain);
  }
  affine({a.type, a.x, a.grad.data, by.coefficients(), false, a.by_x});
}

}  // namespace
}  // namespace lattice
