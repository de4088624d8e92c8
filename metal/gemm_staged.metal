// Convolution for wide layers. A threadgroup owns 64 output rows, taken in `order`, and 64 output
// channels of one group. For each tap that they have and each 16 of the depth, it stages features
// and weights in their own type; then each SIMD-group multiplies every other fragment of the rows
// by half of the channels. Sums are stored from registers.
// buffers: x, weight, table, order, masks, the epilogue's -> out
// sizes: rows, sources, taps, groups, inputs, outputs (both per group), steps
#include "epilogue.h"
#include "matrix.h"
#include "filters.h"
// Lines are padded by 16 bytes, to spread a column over the memory banks.
constexpr int SHORT_PITCH = 16 + 16 / sizeof(T), LONG_PITCH = 64 + 16 / sizeof(T);
constexpr int PITCH = TRANSPOSED ? LONG_PITCH : SHORT_PITCH;
threadgroup T features[64 * SHORT_PITCH];
threadgroup T weights[(TRANSPOSED ? 16 : 64) * PITCH];

const int tile = threadgroup_position_in_grid.y, group = threadgroup_position_in_grid.z;
const int first = int(threadgroup_position_in_grid.x) * 64, words = (taps + 31) / 32;
const int lane = thread_index_in_simdgroup, parity = int(simdgroup_index_in_threadgroup) / 2;
const int own_first = int(simdgroup_index_in_threadgroup) % 2 * 32;
const Place place = place_of(lane);
// Each thread stages eight elements of either tile.
const int index = thread_index_in_threadgroup, line = index / 2, offset = index % 2 * 8;
const int staged_row = order[tile * 64 + line];

float sums[SUMS];
UNROLL for (int i = 0; i < SUMS; ++i) sums[i] = 0.0f;

for (int word = 0; word < words; ++word) {
  const uint mask = lane < 8 ? masks[at(tile * 8 + lane, words, word)] : 0u;
  uint own_masks[ROW_FRAGMENTS];
  UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r)
    own_masks[r] = simd_shuffle(mask, ushort(2 * r + parity));
  for (uint left_over = simd_or(mask); left_over != 0; left_over &= left_over - 1) {
    const uint bit = ctz(left_over), wanted = wanted_fragments(own_masks, bit);
    const int tap = 32 * word + int(bit);
    const int source = staged_row >= 0 ? table[at(tap, rows, staged_row)] : -1;
    const Line<T> feature = line_of(x, source, sources, groups * inputs, group * inputs, inputs);
    const Filters<T> filters =
        filters_of(weight, group, steps & MIRRORED ? taps - 1 - tap : tap, taps, inputs, outputs);
    ROLLED for (int depth = 0; depth < inputs; depth += 16) {
      stage(features + line * SHORT_PITCH + offset, feature, depth + offset);
      if (TRANSPOSED)
        stage(weights + index / 8 * PITCH + index % 8 * 8, filter_line(filters, depth + index / 8),
              first + index % 8 * 8);
      else
        stage(weights + line * PITCH + offset, filter_line(filters, first + line), depth + offset);
      threadgroup_barrier(mem_flags::mem_threadgroup);  // the tiles are filled
      float left[ROW_FRAGMENTS * 4];
      UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r)
        load_operand<4>(left + 4 * r, Tile<T>{features, SHORT_PITCH},
                        (2 * r + parity) * 8 + place.row, 2 * place.column);
      multiply_block<2, TRANSPOSED != 0>(sums, left, wanted, Tile<T>{weights, PITCH}, 0, own_first,
                                         outputs - first, place);
      threadgroup_barrier(mem_flags::mem_threadgroup);  // the tiles are free
    }
  }
}

// The SIMD-group's 32 rows, one for each lane.
const int listed = order[tile * 64 + (lane / 8 * 2 + parity) * 8 + lane % 8];
finish_block(out, sums, BOUND_EPILOGUE, listed, groups * outputs,
             group * outputs + first + own_first, (group + 1) * outputs, place);
