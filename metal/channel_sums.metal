// Partial sums of a - centre and of its product with b - centre. One thread per part and channel.
// buffers: a, b, centres -> out; sizes: rows, channels, part_rows
const int c = thread_position_in_grid.x, part = thread_position_in_grid.y;
const int begin = part * part_rows, end = begin + min(part_rows, rows - begin);
float sum = 0.0f, product = 0.0f;
for (int r = begin; r < end; ++r) {
  const float left = float(a[at(r, channels, c)]) - centres[c];
  sum += left;
  product += left * (float(b[at(r, channels, c)]) - centres[channels + c]);
}
out[at(part, 2 * channels, c)] = sum;
out[at(part, 2 * channels, channels + c)] = product;
