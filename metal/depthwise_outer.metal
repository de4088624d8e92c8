// The depthwise weight gradient, as float32 partial sums. One thread per part and channel.
// buffers: x, grad, pair_sources, pair_rows, part_offsets -> out; sizes: rows, sources, channels
const int c = thread_position_in_grid.x, part = thread_position_in_grid.y;
float total = 0.0f;
for (int pair = part_offsets[part]; pair < part_offsets[part + 1]; ++pair)
  total += element(x, pair_sources[pair], sources, c, channels, 0.0f) *
           element(grad, pair_rows[pair], rows, c, channels, 0.0f);
out[at(part, channels, c)] = total;
