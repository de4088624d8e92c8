// The weight gradient of wide layers, as float32 sums by part. A threadgroup owns a 64 x 64 block
// of one part, a quarter for each SIMD-group, and stages 16 pairs at a time in their own type.
// buffers: x, grad, table, pair_rows, part_offsets, part_taps -> out
// sizes: rows, sources, parts, groups, inputs, outputs (both per group)
#include "matrix.h"
#include "outer.h"
constexpr int PITCH = 64 + 16 / sizeof(T);
threadgroup T gradients[16 * PITCH];
threadgroup T features[16 * PITCH];

const int blocks = (outputs + 63) / 64, part = threadgroup_position_in_grid.z;
const int group = int(threadgroup_position_in_grid.y) / blocks;
const int first_output = int(threadgroup_position_in_grid.y) % blocks * 64;
const int first_input = int(threadgroup_position_in_grid.x) * 64;
const int lane = thread_index_in_simdgroup, quarter = simdgroup_index_in_threadgroup;
const int own_output = quarter / 2 * 32, own_input = quarter % 2 * 32;
const Place place = place_of(lane);
// Eight threads stage one pair, so a SIMD-group stages four of every 16.
const int line = 4 * quarter + lane / 8, offset = lane % 8 * 8;
const device int* tap_sources = table + at(part_taps[part], rows, 0);
const int end = part_offsets[part + 1];

float sums[SUMS];
UNROLL for (int i = 0; i < SUMS; ++i) sums[i] = 0.0f;

for (long pair = part_offsets[part]; pair < end; pair += 128) {
  const Pair own = pair_at(pair_rows, tap_sources, pair + lane % 8 * 16 + line, end);
  ROLLED for (int turn = 0; turn < 8 && pair + 16 * turn < end; ++turn) {
    const int row = simd_shuffle(own.row, ushort(lane / 8 * 8 + turn));
    const int source = simd_shuffle(own.source, ushort(lane / 8 * 8 + turn));
    stage(gradients + line * PITCH + offset,
          line_of(grad, row, rows, groups * outputs, group * outputs, outputs),
          first_output + offset);
    stage(features + line * PITCH + offset,
          line_of(x, source, sources, groups * inputs, group * inputs, inputs),
          first_input + offset);
    threadgroup_barrier(mem_flags::mem_threadgroup);  // the tiles are filled
    UNROLL for (int depth = 0; depth < 16; depth += 8) {
      float left[2 * ROW_FRAGMENTS];
      UNROLL for (int e = 0; e < 2; ++e)
        load_gradients(left + e, Tile<T>{gradients, PITCH}, depth + place.column + e, own_output,
                       place);
      multiply_block<1, true>(sums, left, ~0u, Tile<T>{features, PITCH}, depth, own_input,
                              inputs - first_input, place);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);  // the tiles are free
  }
}

store_block(out + at(group * outputs, parts, part) * inputs, sums, at(parts, inputs, 0),
            first_output + own_output, outputs, first_input + own_input, inputs, place);
