// Finishes an event product: adds up the pushed parts, or else pulls over the target's row.
// One SIMD-group per result.
// buffers: x, offsets, indices, weights, order, pushing, partial -> out
// sizes: sources, columns, targets, parts, weight_step, reordered
const int lane = thread_position_in_grid.x, target = thread_position_in_grid.y;
const int column = thread_position_in_grid.z;
float total = 0.0f;
if (pushing[0] != 0) {
  for (int part = lane; part < parts; part += 32)
    total += partial[at(part, columns, column) * targets + target];
} else {
  float run = 0.0f;  // a long row is summed in runs, which keeps rounding from piling up
  int terms = 0;
  for (long e = long(offsets[target]) + lane; e < offsets[target + 1]; e += 32) {
    const float value = element(x, indices[e], sources, column, columns, 0.0f);
    if (value != 0.0f) run += value * float(weights[reordered ? order[e] : e * weight_step]);
    if (++terms % 256 == 0) {
      total += run;
      run = 0.0f;
    }
  }
  total += run;
}
total = simd_sum(total);
if (lane == 0) out[at(target, columns, column)] = total;
