// What the segment reductions share.

// Segments with more edges than this are shared across a SIMD-group.
constant constexpr int LONG_SEGMENT = 64;

// The share of a reduction that one thread does, for four channels from `first` on. The first
// `count` rows of the grid give each short segment one thread for those; the rest give each long
// one a SIMD-group. The grid is `across` threads wide, which divides 32 or is a multiple of it.
struct Share {
  int segment, first, begin, end, step;
  bool idle;
};

inline Share share_of(uint3 position, int lane, const device int* offsets,
                      const device int* long_segments, int count, int across, int channels) {
  const int span = min(across, 32), rows_each = 32 / span, x = int(position.x);
  const int short_rows = (count + rows_each - 1) / rows_each * rows_each;
  const bool together = int(position.y) >= short_rows;
  const int extra = together ? (int(position.y) - short_rows) / rows_each : 0;
  Share share;
  share.segment = together ? long_segments[extra / span] : min(int(position.y), count - 1);
  share.first = 4 * (together ? x / 32 * 32 + extra % span : x);
  share.begin = offsets[share.segment];
  share.end = offsets[share.segment + 1];
  share.idle = share.first >= channels || together != (share.end - share.begin > LONG_SEGMENT) ||
               (!together && int(position.y) >= count);
  share.step = together ? 32 : 1;
  if (together) share.begin += lane;
  return share;
}

// NaN beats everything, and of equal values the earlier edge wins. Edge -1 is no candidate.
inline bool beats(float value, int edge, float best, int best_edge) {
  if (edge < 0 || best_edge < 0) return best_edge < 0;
  if (isnan(value) || isnan(best)) return isnan(value) && (!isnan(best) || edge < best_edge);
  return value > best || (value == best && edge < best_edge);
}
