// The gradient of segment_max: each input row collects from the outputs that it won.
// buffers: x, winners, offsets, indices -> out; sizes: sources, channels
const int c = thread_position_in_grid.x, r = thread_position_in_grid.y;
float total = 0.0f;
for (int e = offsets[r]; e < offsets[r + 1]; ++e) {
  const int reader = indices[e];
  if (present(reader, sources) && winners[at(reader, channels, c)] == r)
    total += float(x[at(reader, channels, c)]);
}
out[at(r, channels, c)] = T(total);
