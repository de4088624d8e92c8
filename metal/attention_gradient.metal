// Attention's gradients, in two launches so that each result has one writer. The first owns queries
// and also stores `dots`, each result's dot product with its gradient. The second, BY_KEY, owns keys.
// With ENTRIES, each lane of the first sums the bias table's gradient in a column of its own.
// buffers: q, k, v, tiles, query_rows, key_rows, table, query_cells, key_cells, seed, saved, grad,
//   and `out` -> by_q, dots, by_table; or with BY_KEY, and `dots` -> by_k, by_v, which are by edge
// sizes: queries, keys, heads, size, scale, axes, bins, threshold, gain
#include "matrix.h"
#include "random.h"
#include "attention.h"
const int tile = thread_position_in_grid.y, head = thread_position_in_grid.z;
const int first = tiles[at(tile, 4, 0)], end = tiles[at(tile, 4, 1)];
const int first_other = tiles[at(tile, 4, 2)], other_end = tiles[at(tile, 4, 3)];
const int lane = thread_index_in_simdgroup;
const Place place = place_of(lane);
const PositionBias bias = {table + head * axes * bins, query_cells, key_cells, axes, bins};

// The dot products of the first pair are the scores, and those of the second their slopes.
const HeadRows<T> own_first = head_rows(BY_KEY ? k : q, BY_KEY ? keys : queries, heads, size, head);
const HeadRows<T> own_second = head_rows(BY_KEY ? v : grad, own_first.rows, heads, size, head);
const HeadRows<T> other_first =
    head_rows(BY_KEY ? q : k, BY_KEY ? queries : keys, heads, size, head);
const HeadRows<T> other_second = head_rows(BY_KEY ? grad : v, other_first.rows, heads, size, head);
const device int* own_rows = BY_KEY ? key_rows : query_rows;
const device int* other_rows = BY_KEY ? query_rows : key_rows;

int rows[ROW_FRAGMENTS];
float firsts[ROW_FRAGMENTS * OWN], seconds[ROW_FRAGMENTS * OWN], by_firsts[ROW_FRAGMENTS * OWN];
#if BY_KEY
float by_seconds[ROW_FRAGMENTS * OWN];
#else
float own_dots[ROW_FRAGMENTS];
#endif
UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r) {
  rows[r] = row_at(own_rows, first + 8 * r + place.row, end);
  load_run<OWN>(firsts + r * OWN, head_of(own_first, rows[r]), EIGHTS * place.column);
  load_run<OWN>(seconds + r * OWN, head_of(own_second, rows[r]), EIGHTS * place.column);
  UNROLL for (int i = 0; i < OWN; ++i) by_firsts[r * OWN + i] = 0.0f;
#if BY_KEY
  UNROLL for (int i = 0; i < OWN; ++i) by_seconds[r * OWN + i] = 0.0f;
#else
  float result[OWN], product = 0.0f;
  load_run<OWN>(result, head_of(head_rows(out, queries, heads, size, head), rows[r]),
                EIGHTS * place.column);
  UNROLL for (int i = 0; i < OWN; ++i) product += result[i] * seconds[r * OWN + i];
  own_dots[r] = sum_of_row(product);
  if (rows[r] >= 0 && place.column == 0) dots[at(rows[r], heads, head)] = own_dots[r];
#endif
}
#if ENTRIES
threadgroup float columns[ENTRIES * 32];
for (int entry = 0; entry < axes * bins; ++entry) columns[entry * 32 + lane] = 0.0f;
#endif

for (int block = first_other; block < other_end; block += 8) {
  int others[2];
  float weights[ROW_FRAGMENTS * 2], slopes[ROW_FRAGMENTS * 2];
  UNROLL for (int j = 0; j < 2; ++j)
    others[j] = row_at(other_rows, block + place.column + j, other_end);
  dot_rows(weights, 2, firsts, other_first, others, place);
  dot_rows(slopes, 2, seconds, other_second, others, place);
  UNROLL for (int i = 0; i < ROW_FRAGMENTS * 2; ++i) {
    const int query = BY_KEY ? others[i % 2] : rows[i / 2];
    const int key = BY_KEY ? rows[i / 2] : others[i % 2];
    if (query < 0 || key < 0) {
      weights[i] = slopes[i] = 0.0f;
      continue;
    }
    const int own_edge = first + i / 2 * 8 + place.row, other_edge = block + place.column + i % 2;
    const float factor = dropout_factor(seed, threshold, gain, BY_KEY ? other_edge : own_edge,
                                        heads, head, BY_KEY ? own_edge : other_edge);
    const long slot = at(query, heads, head);
    const float score = scored(weights[i], as_type<float>(scale), bias, query, key);
    const float weight = exp2(score - saved[2 * slot]) * saved[2 * slot + 1];
#if BY_KEY
    slopes[i] = weight * (slopes[i] * factor - dots[slot]);
#else
    slopes[i] = weight * (slopes[i] * factor - own_dots[i / 2]);
#endif
    weights[i] = weight * factor;
#if ENTRIES
    ROLLED for (int axis = 0; axis < axes; ++axis)
      columns[bias_entry(bias, query, key, axis) * 32 + lane] += slopes[i];
#endif
  }
  const int other = row_at(other_rows, block + place.row, other_end);
  add_rows(by_firsts, slopes, 2, other_first, other, place);
#if BY_KEY
  add_rows(by_seconds, weights, 2, other_second, other, place);
#endif
}

#if ENTRIES
for (int entry = 0; entry < axes * bins; ++entry) {
  const float total = simd_sum(columns[entry * 32 + lane]);
  if (lane == 0) by_table[at(tile, heads, head) * axes * bins + entry] = total;
}
#endif
UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r) {
  if (rows[r] < 0) continue;
  const long line = at(BY_KEY ? first + 8 * r + place.row : rows[r], heads, head) * size;
#if BY_KEY
  store_head(by_k + line, size, by_firsts + r * OWN, as_type<float>(scale), place);
  store_head(by_v + line, size, by_seconds + r * OWN, 1.0f, place);
#else
  store_head(by_q + line, size, by_firsts + r * OWN, as_type<float>(scale), place);
#endif
}
