// Convolution as an implicit GEMM; on the inverse table it is the input gradient too.
// A threadgroup owns 32 output rows, taken in `order` so that they have similar neighbour masks,
// and 32 output channels of one group. It visits only the taps that its rows have.
// buffers: x, weight, bias, table, order, tile_offsets, tile_taps -> out
// sizes: rows, sources, taps, groups, inputs, outputs (the last two per group)
threadgroup float features[TILE * PITCH];
threadgroup float weights[TILE * PITCH];

const int tile = threadgroup_position_in_grid.y, group = threadgroup_position_in_grid.z;
const int first_output = threadgroup_position_in_grid.x * TILE;
const int quarter = simdgroup_index_in_threadgroup;
// Four threads share a line of a block, eight elements each.
const int line = thread_index_in_threadgroup / 4, first = thread_index_in_threadgroup % 4 * 8;
const int row = tile * TILE + line < rows ? order[tile * TILE + line] : -1;
const int filter = first_output + line < outputs ? group * outputs + first_output + line : -1;

simdgroup_float8x8 sums[4];
for (int i = 0; i < 4; ++i) sums[i] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);

for (int t = tile_offsets[tile]; t < tile_offsets[tile + 1]; ++t) {
  const int tap = tile_taps[t];
  const int source = row >= 0 ? table[at(tap, rows, row)] : -1;
  for (int depth = 0; depth < inputs; depth += TILE) {
    for (int j = first; j < first + 8; ++j) {
      const int i = depth + j;
      const bool inside = i < inputs;
      features[line * PITCH + j] =
          inside ? element(x, source, sources, group * inputs + i, groups * inputs, 0.0f) : 0.0f;
      weights[j * PITCH + line] =
          inside && filter >= 0 ? float(weight[at(filter, taps, tap) * inputs + i]) : 0.0f;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);  // the blocks are filled
    multiply_blocks(sums, features, weights, quarter);
    threadgroup_barrier(mem_flags::mem_threadgroup);  // the blocks are free
  }
}

store_block(sums, features, quarter);
threadgroup_barrier(mem_flags::mem_threadgroup);  // the sums are stored
for (int j = first; j < first + 8; ++j) {
  const int o = group * outputs + first_output + j;
  if (row >= 0 && first_output + j < outputs)
    out[at(row, groups * outputs, o)] = T(features[line * PITCH + j] + bias[o]);
}
