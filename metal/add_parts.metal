// Adds up each tap's parts of a weight gradient, in order. One thread per four inputs.
// buffers: partial, tap_parts -> out; sizes: parts, taps, inputs
const int first = 4 * int(thread_position_in_grid.x), tap = thread_position_in_grid.y;
const int output = thread_position_in_grid.z;
float total[4] = {0.0f, 0.0f, 0.0f, 0.0f}, term[4];
for (int part = tap_parts[tap], end = tap_parts[tap + 1]; part < end; ++part) {
  load_run<4>(term, Line<float>{partial + at(output, parts, part) * inputs, inputs}, first);
  UNROLL for (int j = 0; j < 4; ++j) total[j] += term[j];
}
store_run<4>(out + at(output, taps, tap) * inputs, first, inputs, total);
