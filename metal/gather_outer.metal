// The weight gradient, as float32 partial sums. A part is a run of one tap's pairs, and a
// threadgroup owns a 32 x 32 block of its grad^T x. A second launch adds up each tap's parts.
// buffers: x, grad, pair_sources, pair_rows, part_offsets -> out
// sizes: rows, sources, groups, inputs, outputs (the last two per group)
threadgroup float gradients[TILE * PITCH];
threadgroup float features[TILE * PITCH];

const int blocks = (outputs + TILE - 1) / TILE, part = threadgroup_position_in_grid.z;
const int group = int(threadgroup_position_in_grid.y) / blocks;
const int first_output = int(threadgroup_position_in_grid.y) % blocks * TILE;
const int first_input = threadgroup_position_in_grid.x * TILE;
const int quarter = simdgroup_index_in_threadgroup;
const int line = thread_index_in_threadgroup / 4, first = thread_index_in_threadgroup % 4 * 8;

simdgroup_float8x8 sums[4];
for (int i = 0; i < 4; ++i) sums[i] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);

const int end = part_offsets[part + 1];
for (long pair = part_offsets[part]; pair < end; pair += TILE) {
  const int source = pair + line < end ? pair_sources[pair + line] : -1;
  const int row = pair + line < end ? pair_rows[pair + line] : -1;
  for (int j = first; j < first + 8; ++j) {
    const int o = group * outputs + first_output + j, i = group * inputs + first_input + j;
    gradients[j * PITCH + line] = element(grad, row, rows, o, groups * outputs, 0.0f);
    features[line * PITCH + j] = element(x, source, sources, i, groups * inputs, 0.0f);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  multiply_blocks(sums, gradients, features, quarter);
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

store_block(sums, features, quarter);
threadgroup_barrier(mem_flags::mem_threadgroup);
const long filter = at(part, groups * outputs, group * outputs + first_output + line);
for (int j = first; j < first + 8; ++j)
  if (first_output + line < outputs && first_input + j < inputs)
    out[filter * inputs + first_input + j] = features[line * PITCH + j];
