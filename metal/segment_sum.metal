// The weighted sum or the mean of each segment.
// buffers: x, offsets, indices, long_segments, weights -> out
// sizes: count, sources, channels, weighted, mean
const Share share = share_of(thread_position_in_grid, offsets, long_segments, count, channels);
if (share.idle) return;
float total = 0.0f;
for (long e = share.first; e < share.end; e += share.step) {
  const float value = element(x, indices[e], sources, share.channel, channels, 0.0f);
  total += weighted ? weights[e] * value : value;
}
if (share.step > 1) {
  total = simd_sum(total);
  if (thread_index_in_simdgroup > 0) return;
}
const int divisor = mean ? max(share.end - share.first, 1) : 1;
out[at(share.segment, channels, share.channel)] = T(total / float(divisor));
