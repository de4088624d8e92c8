// By part, the sums of a - centre and of its product with b - centre.
// `centring` is 0 for the two rows of `centres`; 1 for a typical value of a, which is b too; and 2
// for a norm's gradient, where a is not centred and the first row of `centres` is b's mean.
// buffers: a, b, y, centres -> out; sizes: rows, channels, parts, across, centring, gated
#include "channels.h"
threadgroup float scratch[CHANNEL_SCRATCH];
const Strip strip = strip_of(thread_position_in_grid, across, rows, parts);
float a_centre[4], b_centre[4], left[4], right[4], sums[8];
if (centring == 1) {
  load_typical(a_centre, a, rows, channels, strip.first);
} else {
  load_run<4>(a_centre, row_of(centres, centring == 0 ? 0 : -1, 2, channels), strip.first);
  load_run<4>(b_centre, row_of(centres, centring == 0 ? 1 : 0, 2, channels), strip.first);
}
UNROLL for (int i = 0; i < 8; ++i) sums[i] = 0.0f;
for (long r = strip.begin; r < strip.end; r += DOWN) {
  load_gated(left, a, y, gated != 0, r, channels, strip.first);
  if (centring != 1) load_run<4>(right, Line<T>{b + r * channels, channels}, strip.first);
  UNROLL for (int j = 0; j < 4; ++j) {
    const float centred = left[j] - a_centre[j];
    sums[j] += centred;
    sums[4 + j] += centred * (centring == 1 ? centred : right[j] - b_centre[j]);
  }
}
add_down(sums, scratch, strip);
if (strip.down > 0) return;
UNROLL for (int i = 0; i < 2; ++i)
  store_run<4>(out + at(2 * strip.part + i, channels, 0), strip.first, channels, sums + 4 * i);
