// Sums down the channels of a matrix. A threadgroup owns a part of the rows and up to 32 channels:
// up to eight threads across, with four channels each, and 32 down, which take the rows in turn.
// A thread keeps eight sums: four first moments, then four second ones.

constant constexpr int DOWN = 32;
constant constexpr int CHANNEL_SCRATCH = (DOWN + 1) * 8 * 8;

struct Strip {
  int first, across, down, part;
  long begin, end;
};

inline Strip strip_of(uint3 position, int across, int rows, int parts) {
  const int part = int(position.y) / DOWN, down = int(position.y) % DOWN;
  return Strip{4 * int(position.x),
               int(position.x) % across,
               down,
               part,
               long(part) * rows / parts + down,
               long(part + 1) * rows / parts};
}

// Adds the sums of the threads above one another, in a fixed order. Each of them gets the total.
inline void add_down(thread float* sums, threadgroup float* scratch, Strip strip) {
  threadgroup float* column = scratch + 8 * strip.across;
  UNROLL for (int i = 0; i < 8; ++i) column[64 * strip.down + i] = sums[i];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (strip.down < 8) {
    float total = 0.0f;
    for (int down = 0; down < DOWN; ++down) total += column[64 * down + strip.down];
    column[64 * DOWN + strip.down] = total;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL for (int i = 0; i < 8; ++i) sums[i] = column[64 * DOWN + i];
}

// The totals of a [part][2][channel] array. Every threadgroup adds them up for itself, which spares
// a launch; with about sqrt(rows) / 2 parts, that is half as many reads as the features need.
inline void add_parts(thread float* sums, const device float* partial, int parts, int channels,
                      threadgroup float* scratch, Strip strip) {
  UNROLL for (int i = 0; i < 8; ++i) sums[i] = 0.0f;
  for (int part = strip.down; part < parts; part += DOWN) {
    float term[8];
    UNROLL for (int i = 0; i < 2; ++i)
        load_run<4>(term + 4 * i, row_of(partial, 2 * part + i, 2 * parts, channels), strip.first);
    UNROLL for (int i = 0; i < 8; ++i) sums[i] += term[i];
  }
  add_down(sums, scratch, strip);
}

// Sums about a typical value need one pass and lose nothing to cancellation. The median of three
// rows is one, even if another is far off.
template <typename E>
inline void load_typical(thread float* to, const device E* x, int rows, int channels, int first) {
  float a[4], b[4], c[4];
  load_run<4>(a, row_of(x, rows / 7, rows, channels), first);
  load_run<4>(b, row_of(x, rows / 2, rows, channels), first);
  load_run<4>(c, row_of(x, rows - 1 - rows / 7, rows, channels), first);
  UNROLL for (int j = 0; j < 4; ++j) to[j] = max(min(a[j], b[j]), min(max(a[j], b[j]), c[j]));
}

// A row of a gradient; with `gated`, only where the same row of `y` is positive.
template <typename E>
inline void load_gated(thread float* to, const device E* grad, const device E* y, bool gated,
                       long row, int channels, int first) {
  load_run<4>(to, Line<E>{grad + row * channels, channels}, first);
  if (!gated) return;
  float gate[4];
  load_run<4>(gate, Line<E>{y + row * channels, channels}, first);
  UNROLL for (int j = 0; j < 4; ++j) to[j] = gate[j] > 0.0f ? to[j] : 0.0f;
}
