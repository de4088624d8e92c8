// Convolution with one channel per group. One thread per element; weight is [tap][channel].
// buffers: x, weight, bias, table -> out; sizes: rows, sources, taps, channels
const int c = thread_position_in_grid.x, r = thread_position_in_grid.y;
float total = 0.0f;
for (int tap = 0; tap < taps; ++tap) {
  const int source = table[at(tap, rows, r)];
  if (present(source, sources))
    total += float(x[at(source, channels, c)]) * float(weight[at(tap, channels, c)]);
}
out[at(r, channels, c)] = T(total + bias[c]);
