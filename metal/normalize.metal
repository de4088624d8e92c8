// The second launch of batch normalization: from the sums by part to the result, with residual and
// ReLU, the mean and variance, and the running ones moved towards them.
// buffers: x, partial, scale, shift, residual, running_mean, running_var
//   -> out, moments, moved_mean, moved_var
// sizes: rows, channels, parts, across, steps, eps, momentum (the last two as the bits of a float)
#include "channels.h"
threadgroup float scratch[CHANNEL_SCRATCH];
const bool has_residual = (steps & 1) != 0, relu = (steps & 2) != 0;
const Strip strip = strip_of(thread_position_in_grid, across, rows, parts);
const int first = strip.first;
float sums[8], mean[4], var[4], gain[4], offset[4], y[4], skip[4];
add_parts(sums, partial, parts, channels, scratch, strip);
load_typical(mean, x, rows, channels, first);
load_run<4>(gain, Line<float>{scale, channels}, first);
load_run<4>(offset, Line<float>{shift, channels}, first);
UNROLL for (int j = 0; j < 4; ++j) {
  const float away = sums[j] / float(rows), spread = sums[4 + j] / float(rows) - away * away;
  mean[j] += away;
  var[j] = spread < 0.0f ? 0.0f : spread;
  gain[j] *= precise::rsqrt(var[j] + as_type<float>(eps));
}
if (thread_position_in_grid.y == 0) {
  store_run<4>(moments, first, channels, mean);
  store_run<4>(moments + channels, first, channels, var);
  float old_mean[4], old_var[4];
  load_run<4>(old_mean, Line<float>{running_mean, channels}, first);
  load_run<4>(old_var, Line<float>{running_var, channels}, first);
  UNROLL for (int j = 0; j < 4; ++j) {
    old_mean[j] += as_type<float>(momentum) * (mean[j] - old_mean[j]);
    old_var[j] += as_type<float>(momentum) * (var[j] - old_var[j]);
  }
  store_run<4>(moved_mean, first, channels, old_mean);
  store_run<4>(moved_var, first, channels, old_var);
}
for (long r = strip.begin; r < strip.end; r += DOWN) {
  load_run<4>(y, Line<T>{x + r * channels, channels}, first);
  load_run<4>(skip, Line<T>{residual + r * channels, has_residual ? channels : 0}, first);
  UNROLL for (int j = 0; j < 4; ++j) {
    y[j] = (y[j] - mean[j]) * gain[j] + offset[j] + skip[j];
    if (relu && y[j] < 0.0f) y[j] = 0.0f;
  }
  store_run<4>(out + r * channels, first, channels, y);
}
