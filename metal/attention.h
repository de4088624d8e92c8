// What attention's kernels share. A SIMD-group owns a tile of rows of one segment and head, and
// walks over the segment's other rows: the keys if it owns queries, and the reverse.
// Constants: EIGHTS, the head size in eights; ROW_FRAGMENTS, the tile's rows in eights;
// BIASED and DROPPING, which are 0 if there is no position bias and no dropout.
//
// Position p of fragment s stands for channel EIGHTS * p + s, so a lane's channels are contiguous.

constant constexpr int OWN = 2 * EIGHTS;  // a lane's channels of one row
constant constexpr float LOG2_E = 1.44269504f;

// One head of a (rows, heads, size) array, read through the edges of a segment.
template <typename E>
struct HeadRows {
  const device E* data;
  int rows, heads, size, head;
};

template <typename E>
inline HeadRows<E> head_rows(const device E* data, int rows, int heads, int size, int head) {
  return HeadRows<E>{data, rows, heads, size, head};
}

template <typename E>
inline Line<E> head_of(HeadRows<E> x, int row) {
  return line_of(x.data, row, x.rows, x.heads * x.size, x.head * x.size, x.size);
}

inline int row_at(const device int* indices, int edge, int end) {
  return edge < end ? indices[edge] : -1;
}

// The four lanes that hold one row of a fragment differ in bits 0 and 3.
inline float sum_of_row(float x) {
  x += simd_shuffle_xor(x, 1);
  return x + simd_shuffle_xor(x, 8);
}

inline float max_of_row(float x) {
  x = max(x, simd_shuffle_xor(x, 1));
  return max(x, simd_shuffle_xor(x, 8));
}

// dots[r * pitch + j] = own row r . row `others[j]` of x, for the lane's two columns j.
template <typename E>
inline void dot_rows(thread float* dots, int pitch, const thread float* own, HeadRows<E> x,
                     const thread int* others, Place place) {
  float right[OWN];
  UNROLL for (int j = 0; j < 2; ++j)
      load_run<EIGHTS>(right + j * EIGHTS, head_of(x, others[j]), EIGHTS * place.row);
  UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r) {
    dots[r * pitch] = dots[r * pitch + 1] = 0.0f;
    UNROLL for (int s = 0; s < EIGHTS; ++s)
        multiply_add(dots + r * pitch, float2{own[r * OWN + s], own[r * OWN + EIGHTS + s]},
                     float2{right[s], right[EIGHTS + s]});
  }
}

// Adds eight rows of x, by their weights, to each own row. `other` is the one at place.row.
template <typename E>
inline void add_rows(thread float* sums, const thread float* weights, int pitch, HeadRows<E> x,
                     int other, Place place) {
  float right[OWN];
  load_run<OWN>(right, head_of(x, other), EIGHTS * place.column);
  UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r) {
    UNROLL for (int s = 0; s < EIGHTS; ++s)
        multiply_add(sums + r * OWN + 2 * s, float2{weights[r * pitch], weights[r * pitch + 1]},
                     float2{right[s], right[EIGHTS + s]});
  }
}

// Stores a row that add_rows summed.
template <typename E>
inline void store_head(device E* line, int size, const thread float* sums, float factor,
                       Place place) {
  float ordered[OWN];
  UNROLL for (int i = 0; i < OWN; ++i) ordered[i] = sums[i % EIGHTS * 2 + i / EIGHTS] * factor;
  UNROLL for (int i = 0; i + 4 <= OWN; i += 4)
      store_run<4>(line, EIGHTS * place.column + i, size, ordered + i);
  if (OWN % 4 != 0) store_run<2>(line, EIGHTS * place.column + OWN - 2, size, ordered + OWN - 2);
}

struct PositionBias {
  const device float* table;  // the head's own
  const device int *query_cells, *key_cells;
  int axes, bins;
};

inline int bias_entry(PositionBias bias, int query, int key, int axis) {
  const int offset =
      bias.query_cells[at(query, bias.axes, axis)] - bias.key_cells[at(key, bias.axes, axis)];
  return axis * bias.bins + bias.bins / 2 + max(-(bias.bins / 2), min(offset, bias.bins / 2));
}

// A pair's score in powers of two.
inline float scored(float dot, float scale, PositionBias bias, int query, int key) {
  float score = dot * scale;
  ROLLED for (int axis = 0; BIASED && axis < bias.axes; ++axis) score +=
      bias.table[bias_entry(bias, query, key, axis)];
  return score * LOG2_E;
}

// What dropout multiplies a pair's weight by.
inline float dropout_factor(const device uint* seed, int threshold, int gain, int query_edge,
                            int heads, int head, int key_edge) {
  if (!DROPPING) return 1.0f;
  const uint draw = random_draw(seed, uint(query_edge) * uint(heads) + uint(head), uint(key_edge));
  return draw < uint(threshold) ? 0.0f : as_type<float>(gain);
}
