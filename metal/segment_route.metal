// The gradient of segment_max: each input row collects from the outputs that it won.
// One thread per four channels.
// buffers: x, winners, offsets, indices -> out; sizes: sources, channels
const int first = 4 * int(thread_position_in_grid.x), r = thread_position_in_grid.y;
float total[4] = {0.0f, 0.0f, 0.0f, 0.0f}, values[4];
for (int e = offsets[r], end = offsets[r + 1]; e < end; ++e) {
  const int reader = indices[e];
  const Line<T> line = row_of(x, reader, sources, channels);
  load_run<4>(values, line, first);
  UNROLL for (int j = 0; j < 4; ++j)
    if (first + j < line.length && winners[at(reader, channels, first + j)] == r)
      total[j] += values[j];
}
store_run<4>(out + at(r, channels, 0), first, channels, total);
