// The weighted sum or the mean of each segment.
// buffers: x, offsets, indices, long_segments, weights -> out
// sizes: count, across, sources, channels, weighted, mean
#include "segments.h"
const Share share = share_of(thread_position_in_grid, thread_index_in_simdgroup, offsets,
                             long_segments, count, across, channels);
if (share.idle) return;
float total[4] = {0.0f, 0.0f, 0.0f, 0.0f}, values[4];
for (long e = share.begin; e < share.end; e += share.step) {
  const float weight = weighted ? weights[e] : 1.0f;
  load_run<4>(values, row_of(x, indices[e], sources, channels), share.first);
  UNROLL for (int j = 0; j < 4; ++j) total[j] += weight * values[j];
}
if (share.step > 1) {
  UNROLL for (int j = 0; j < 4; ++j) total[j] = simd_sum(total[j]);
  if (thread_index_in_simdgroup > 0) return;
}
const int divisor = mean ? max(share.end - share.begin, 1) : 1;
UNROLL for (int j = 0; j < 4; ++j) total[j] /= float(divisor);
store_run<4>(out + at(share.segment, channels, 0), share.first, channels, total);
