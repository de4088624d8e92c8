// Convolution for narrow layers and deep levels, with no staging of its operands.
// A SIMD-group owns a block of output rows, taken in `order` so that they have similar taps, and of
// one group's output channels. Each fragment of eight rows visits only the taps in its mask.
// With SHARES of 4, the threadgroup's SIMD-groups own one block together and deal out its taps.
// It multiplies DEPTH_FRAGMENTS eights of the depth at a time.
// buffers: x, weight, table, order, masks, the epilogue's; with BITS, scales and biases -> out
// sizes: rows, sources, taps, groups, inputs, outputs (both per group), steps; with BITS, run
#include "epilogue.h"
#include "matrix.h"
#include "filters.h"
const int lane = thread_index_in_simdgroup, share = int(simdgroup_index_in_threadgroup) % SHARES;
const int block = int(threadgroup_position_in_grid.y * 4 + simdgroup_index_in_threadgroup) / SHARES;
const int group = threadgroup_position_in_grid.z, words = (taps + 31) / 32;
const int first = int(threadgroup_position_in_grid.x) * 8 * COLUMN_FRAGMENTS;
const Place place = place_of(lane);

// The block's rows, one for each lane.
const int listed = lane < 8 * ROW_FRAGMENTS ? order[block * ROW_FRAGMENTS * 8 + lane] : -1;
float sums[SUMS];
UNROLL for (int i = 0; i < SUMS; ++i) sums[i] = 0.0f;

for (int word = 0, turn = 0; word < words; ++word) {
  uint own_masks[ROW_FRAGMENTS], left_over = 0;
  UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r) {
    own_masks[r] = masks[at(block * ROW_FRAGMENTS + r, words, word)];
    left_over |= own_masks[r];
  }
  for (; left_over != 0; left_over &= left_over - 1) {
    if (turn++ % SHARES != share) continue;
    const uint bit = ctz(left_over), wanted = wanted_fragments(own_masks, bit);
    const int tap = 32 * word + int(bit);
    const int source = listed >= 0 ? table[at(tap, rows, listed)] : -1;
    Line<T> features[ROW_FRAGMENTS];
    UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r)
      features[r] = line_of(x, simd_shuffle(source, ushort(8 * r + place.row)), sources,
                            groups * inputs, group * inputs, inputs);
#if BITS
    const PackedFilters filters =
        packed_filters_of(weight, scales, biases, run, group, groups, tap, inputs, outputs);
#else
    const Filters<T> filters =
        filters_of(weight, group, steps & MIRRORED ? taps - 1 - tap : tap, taps, inputs, outputs);
#endif
    const int last_eight = WHOLE ? inputs % (8 * DEPTH_FRAGMENTS) : 0;
    ROLLED for (int depth = 0; depth < inputs - last_eight; depth += 8 * DEPTH_FRAGMENTS)
      multiply_rows<DEPTH_FRAGMENTS>(sums, features, wanted, filters, depth, first, outputs, place);
    if (last_eight)
      multiply_rows<1>(sums, features, wanted, filters, inputs - 8, first, outputs, place);
  }
}

#if SHARES > 1
threadgroup float others[(SHARES - 1) * SUMS * 32];
add_shares<SHARES>(sums, others, share, lane);
if (share > 0) return;
#endif
finish_block(out, sums, BOUND_EPILOGUE, listed, groups * outputs, group * outputs + first,
             (group + 1) * outputs, place);
