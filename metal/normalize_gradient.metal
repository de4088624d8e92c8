// The second launch of batch normalization's gradient, from the sums of grad and of its product
// with the centred x. With `gated`, the gradient first passes the ReLU that gave y.
// buffers: x, grad, y, partial, scale, moments -> by_x, by_scale, by_shift
// sizes: rows, channels, parts, across, gated, eps (as the bits of a float)
#include "channels.h"
threadgroup float scratch[CHANNEL_SCRATCH];
const Strip strip = strip_of(thread_position_in_grid, across, rows, parts);
const int first = strip.first;
float sums[8], mean[4], slope[4], gain[4], offset[4], values[4], incoming[4];
add_parts(sums, partial, parts, channels, scratch, strip);
load_run<4>(mean, row_of(moments, 0, 2, channels), first);
load_run<4>(values, row_of(moments, 1, 2, channels), first);
load_run<4>(gain, Line<float>{scale, channels}, first);
UNROLL for (int j = 0; j < 4; ++j) {
  const float inverse = precise::rsqrt(values[j] + as_type<float>(eps));
  gain[j] *= inverse;
  sums[4 + j] *= inverse;
  slope[j] = -gain[j] * inverse * sums[4 + j] / float(rows);
  offset[j] = -gain[j] * sums[j] / float(rows);
}
if (thread_position_in_grid.y == 0) {
  store_run<4>(by_shift, first, channels, sums);
  store_run<4>(by_scale, first, channels, sums + 4);
}
for (long r = strip.begin; r < strip.end; r += DOWN) {
  load_run<4>(values, Line<T>{x + r * channels, channels}, first);
  load_gated(incoming, grad, y, gated != 0, r, channels, first);
  UNROLL for (int j = 0; j < 4; ++j)
    values[j] = (values[j] - mean[j]) * slope[j] + offset[j] + incoming[j] * gain[j];
  store_run<4>(by_x + r * channels, first, channels, values);
}
