// The maximum of each segment, and the row that it came from.
// buffers: x, offsets, indices, long_segments -> out, winners; sizes: count, sources, channels
const Share share = share_of(thread_position_in_grid, offsets, long_segments, count, channels);
if (share.idle) return;
float best = 0.0f;
int best_edge = -1;
for (long e = share.first; e < share.end; e += share.step) {
  const float value = element(x, indices[e], sources, share.channel, channels, 0.0f);
  if (beats(value, int(e), best, best_edge)) {
    best = value;
    best_edge = int(e);
  }
}
if (share.step > 1) {
  for (ushort distance = 16; distance > 0; distance /= 2) {
    const float value = simd_shuffle_xor(best, distance);
    const int edge = simd_shuffle_xor(best_edge, distance);
    if (beats(value, edge, best, best_edge)) {
      best = value;
      best_edge = edge;
    }
  }
  if (thread_index_in_simdgroup > 0) return;
}
out[at(share.segment, channels, share.channel)] = T(best);
winners[at(share.segment, channels, share.channel)] = best_edge < 0 ? -1 : indices[best_edge];
