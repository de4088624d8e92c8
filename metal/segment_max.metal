// The maximum of each segment, and the row that it came from.
// buffers: x, offsets, indices, long_segments -> out, winners
// sizes: count, across, sources, channels
#include "segments.h"
const Share share = share_of(thread_position_in_grid, thread_index_in_simdgroup, offsets,
                             long_segments, count, across, channels);
if (share.idle) return;
float best[4] = {0.0f, 0.0f, 0.0f, 0.0f}, values[4];
int best_edge[4] = {-1, -1, -1, -1};
for (long e = share.begin; e < share.end; e += share.step) {
  load_run<4>(values, row_of(x, indices[e], sources, channels), share.first);
  UNROLL for (int j = 0; j < 4; ++j) {
    if (!beats(values[j], int(e), best[j], best_edge[j])) continue;
    best[j] = values[j];
    best_edge[j] = int(e);
  }
}
if (share.step > 1) {
  for (ushort distance = 16; distance > 0; distance /= 2) {
    UNROLL for (int j = 0; j < 4; ++j) {
      const float value = simd_shuffle_xor(best[j], distance);
      const int edge = simd_shuffle_xor(best_edge[j], distance);
      const bool better = beats(value, edge, best[j], best_edge[j]);
      best[j] = better ? value : best[j];
      best_edge[j] = better ? edge : best_edge[j];
    }
  }
  if (thread_index_in_simdgroup > 0) return;
}
const long row = at(share.segment, channels, 0);
store_run<4>(out + row, share.first, channels, best);
UNROLL for (int j = 0; j < 4; ++j)
  if (share.first + j < channels)
    winners[row + share.first + j] = best_edge[j] < 0 ? -1 : indices[best_edge[j]];
