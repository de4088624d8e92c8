// Convolution with one channel per group. One thread per four channels; weight is [channel][tap].
// buffers: x, weight, table, the epilogue's -> out; sizes: rows, sources, taps, channels, steps
#include "epilogue.h"
const int first = 4 * int(thread_position_in_grid.x), r = thread_position_in_grid.y;
float total[4] = {0.0f, 0.0f, 0.0f, 0.0f}, values[4];
for (int tap = 0; tap < taps; ++tap) {
  const int source = table[at(tap, rows, r)];
  if (!present(source, sources)) continue;
  load_run<4>(values, row_of(x, source, sources, channels), first);
  UNROLL for (int j = 0; j < 4; ++j)
    total[j] += values[j] * element(weight, first + j, channels, tap, taps, 0.0f);
}
const Folded<4> folded = folded_run<4>(BOUND_EPILOGUE, first, channels);
finish_run<4>(out, total, BOUND_EPILOGUE, folded, r, channels, first, channels);
