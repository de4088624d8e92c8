// out[e] = a[owners[e]] . b[indices[e]]. One thread per edge.
// buffers: a, b, owners, indices -> out; sizes: sources, channels
const int e = thread_position_in_grid.x;
const Line<T> left = Line<T>{a + at(owners[e], channels, 0), channels};
const Line<T> right = row_of(b, indices[e], sources, channels);
float total = 0.0f, p[4], q[4];
for (int first = 0; first < channels; first += 4) {
  load_run<4>(p, left, first);
  load_run<4>(q, right, first);
  UNROLL for (int j = 0; j < 4; ++j) total += p[j] * q[j];
}
out[e] = total;
