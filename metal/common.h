// Prepended to every kernel. A kernel file is a function body: MLX writes the signature from the
// buffers named in its first comment, and the sizes named there arrive as `const int` locals.
// Every input is padded to eight elements, so all of them live in the device address space.

// The register tile of both convolution kernels: 128 threads multiply 32 x 32 blocks.
constant constexpr int TILE = 32;
constant constexpr int PITCH = TILE + 4;  // padded, to spread a column over the memory banks

// Segments with more edges than this are shared across a SIMD-group.
constant constexpr int LONG_SEGMENT = 64;

inline bool present(int row, int rows) { return uint(row) < uint(rows); }

// Offsets are 64-bit: a matrix may hold more than 2^31 elements.
inline long at(int row, int columns, int column) { return long(row) * columns + column; }

// A missing row is never read, so no NaN can leak from it.
template <typename T>
inline float element(const device T* x, int row, int rows, int column, int columns, float fill) {
  return present(row, rows) && column < columns ? float(x[at(row, columns, column)]) : fill;
}

// sums += left * right, for the 16 x 16 quarter of the block that this SIMD-group owns.
inline void multiply_blocks(thread simdgroup_float8x8* sums, const threadgroup float* left,
                            const threadgroup float* right, int quarter) {
  for (int k = 0; k < TILE; k += 8) {
    simdgroup_float8x8 a[2], b[2];
    for (int i = 0; i < 2; ++i) {
      simdgroup_load(a[i], left + (quarter / 2 * 16 + 8 * i) * PITCH + k, PITCH);
      simdgroup_load(b[i], right + k * PITCH + quarter % 2 * 16 + 8 * i, PITCH);
    }
    for (int i = 0; i < 4; ++i) simdgroup_multiply_accumulate(sums[i], a[i / 2], b[i % 2], sums[i]);
  }
}

// simdgroup_store has no bounds, so results pass through threadgroup memory on their way out.
inline void store_block(thread simdgroup_float8x8* sums, threadgroup float* block, int quarter) {
  for (int i = 0; i < 4; ++i) {
    const int row = quarter / 2 * 16 + i / 2 * 8, column = quarter % 2 * 16 + i % 2 * 8;
    simdgroup_store(sums[i], block + row * PITCH + column, PITCH);
  }
}

// The share of a segment reduction that one thread does. The first `count` rows of the grid give
// each short segment a thread per channel; the rest give each long one a SIMD-group per channel.
struct Share {
  int segment, channel, first, end, step;
  bool idle;
};

inline Share share_of(uint3 position, const device int* offsets, const device int* long_segments,
                      int count, int channels) {
  const int x = int(position.x), extra = int(position.y) - count, span = min(channels, 32);
  const bool together = extra >= 0;
  Share share;
  share.segment = together ? long_segments[extra / span] : int(position.y);
  share.channel = together ? x / 32 * 32 + extra % span : x;
  share.first = offsets[share.segment];
  share.end = offsets[share.segment + 1];
  share.idle = share.channel >= channels || together != (share.end - share.first > LONG_SEGMENT);
  share.step = together ? 32 : 1;
  if (together) share.first += x % 32;
  return share;
}

// NaN beats everything, and of equal values the earlier edge wins. Edge -1 is no candidate.
inline bool beats(float value, int edge, float best, int best_edge) {
  if (edge < 0 || best_edge < 0) return best_edge < 0;
  if (isnan(value) || isnan(best)) return isnan(value) && (!isnan(best) || edge < best_edge);
  return value > best || (value == best && edge < best_edge);
}

inline uint scramble(uint h) {
  h = (h ^ (h >> 16)) * 0x85ebca6bu;
  h = (h ^ (h >> 13)) * 0xc2b2ae35u;
  return h ^ (h >> 16);
}

// How many positions a random stream skips at one draw. `law` is two seed words, then the chance
// of surviving 2^level positions.
inline uint random_gap(const device uint* law, int levels, uint stream, uint counter) {
  const uint first_key = scramble(scramble(stream) ^ law[0]);
  const uint second_key = scramble(stream * 0x9e3779b9u + law[1]);
  const uint draw = scramble(scramble(counter + first_key) ^ second_key);
  uint survival = 0xffffffffu, gap = 0;
  for (int level = levels - 1; level >= 0; --level) {
    const uint longer = mulhi(survival, law[2 + level]);
    if (longer > draw) {
      survival = longer;
      gap |= 1u << level;
    }
  }
  return gap;
}
