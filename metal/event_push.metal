// Adds the rows of the active events into zeroed partial sums, if pushing was chosen.
// A SIMD-group owns one column's part of the events, and each lane owns the targets that match it
// modulo 32, so no two threads add to one sum and no float atomics are needed.
// buffers: x, offsets, indices, weights, order, pushing -> out
// sizes: sources, columns, targets, part_sources, weight_step, reordered
if (pushing[0] == 0) return;
const int lane = thread_position_in_grid.x, part = thread_position_in_grid.y;
const int column = thread_position_in_grid.z;
device float* sums = out + at(part, columns, column) * targets;
const long begin = long(part) * part_sources, end = min(begin + part_sources, long(sources));
for (long first = begin; first < end; first += 32) {
  const float mine = first + lane < end ? x[(first + lane) * columns + column] : 0.0f;
  if (!simd_any(mine != 0.0f)) continue;
  for (ushort j = 0; j < 32; ++j) {
    const float value = simd_shuffle(mine, j);
    if (value == 0.0f) continue;
    for (int e = offsets[first + j]; e < offsets[first + j + 1]; ++e) {
      const int target = indices[e];
      if (target % 32 == lane && present(target, targets))
        sums[target] += value * float(weights[reordered ? order[e] : e * weight_step]);
    }
  }
}
