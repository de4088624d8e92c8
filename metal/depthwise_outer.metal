// The depthwise weight gradient, as float32 sums by part. One thread per part and four channels.
// buffers: x, grad, table, pair_rows, part_offsets, part_taps -> out
// sizes: rows, sources, channels
const int first = 4 * int(thread_position_in_grid.x), part = thread_position_in_grid.y;
const device int* tap_sources = table + at(part_taps[part], rows, 0);
float total[4] = {0.0f, 0.0f, 0.0f, 0.0f}, a[4], b[4];
for (int pair = part_offsets[part], end = part_offsets[part + 1]; pair < end; ++pair) {
  const int row = pair_rows[pair];
  load_run<4>(a, row_of(x, tap_sources[row], sources, channels), first);
  load_run<4>(b, row_of(grad, row, rows, channels), first);
  UNROLL for (int j = 0; j < 4; ++j) total[j] += a[j] * b[j];
}
store_run<4>(out + at(part, channels, 0), first, channels, total);
