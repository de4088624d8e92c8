// The weight gradient of narrow layers, as float32 sums by part. A threadgroup owns a block of one
// part, and its four SIMD-groups take turns at 32 of the part's pairs.
// buffers: x, grad, table, pair_rows, part_offsets, part_taps -> out
// sizes: rows, sources, parts, groups, inputs, outputs (both per group)
#include "matrix.h"
#include "outer.h"
threadgroup float others[3 * SUMS * 32];

const int blocks = (outputs + 8 * ROW_FRAGMENTS - 1) / (8 * ROW_FRAGMENTS);
const int part = threadgroup_position_in_grid.z, group = int(threadgroup_position_in_grid.y) / blocks;
const int first_output = int(threadgroup_position_in_grid.y) % blocks * 8 * ROW_FRAGMENTS;
const int first_input = int(threadgroup_position_in_grid.x) * 8 * COLUMN_FRAGMENTS;
const int lane = thread_index_in_simdgroup, share = simdgroup_index_in_threadgroup;
const Place place = place_of(lane);
const device int* tap_sources = table + at(part_taps[part], rows, 0);
const int end = part_offsets[part + 1];

float sums[SUMS];
UNROLL for (int i = 0; i < SUMS; ++i) sums[i] = 0.0f;

for (long pair = long(part_offsets[part]) + 32 * share; pair < end; pair += 128) {
  const Pair own = pair_at(pair_rows, tap_sources, pair + lane, end);
  ROLLED for (int next = 0; next < 32 && pair + next < end; next += 8) {
    float left[2 * ROW_FRAGMENTS];
    UNROLL for (int e = 0; e < 2; ++e) {
      const int row = simd_shuffle(own.row, ushort(next + place.column + e));
      load_gradients(left + e, line_of(grad, row, rows, groups * outputs, group * outputs, outputs),
                     0, first_output, place);
    }
    const int source = simd_shuffle(own.source, ushort(next + place.row));
    const Line<T> feature = line_of(x, source, sources, groups * inputs, group * inputs, inputs);
    multiply_block<1, true>(sums, left, ~0u, feature, 0, first_input, inputs, place);
  }
}

add_shares<4>(sums, others, share, lane);
if (share > 0) return;
store_block(out + at(group * outputs, parts, part) * inputs, sums, at(parts, inputs, 0),
            first_output, outputs, first_input, inputs, place);
