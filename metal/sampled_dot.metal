// out[e] = a[owners[e]] . b[indices[e]]. One thread per edge.
// buffers: a, b, owners, indices -> out; sizes: sources, channels
const int e = thread_position_in_grid.x;
float total = 0.0f;
for (int c = 0; c < channels; ++c)
  total += float(a[at(owners[e], channels, c)]) * element(b, indices[e], sources, c, channels, 0.0f);
out[e] = total;
