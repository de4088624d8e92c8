// Attention with a running softmax. A SIMD-group owns a tile of queries, and meets 16 keys at once.
// buffers: q, k, v, tiles, query_rows, key_rows, table, query_cells, key_cells, seed -> out, saved
// sizes: queries, keys, heads, size, scale, axes, bins, threshold, gain
#include "matrix.h"
#include "random.h"
#include "attention.h"
const int tile = thread_position_in_grid.y, head = thread_position_in_grid.z;
const int first = tiles[at(tile, 4, 0)], end = tiles[at(tile, 4, 1)];
const int first_key = tiles[at(tile, 4, 2)], key_end = tiles[at(tile, 4, 3)];
const Place place = place_of(thread_index_in_simdgroup);
const PositionBias bias = {table + head * axes * bins, query_cells, key_cells, axes, bins};

int rows[ROW_FRAGMENTS];
float own[ROW_FRAGMENTS * OWN], totals[ROW_FRAGMENTS * OWN];
float maxima[ROW_FRAGMENTS], sums[ROW_FRAGMENTS];
UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r) {
  rows[r] = row_at(query_rows, first + 8 * r + place.row, end);
  load_run<OWN>(own + r * OWN, head_of(head_rows(q, queries, heads, size, head), rows[r]),
                EIGHTS * place.column);
  UNROLL for (int i = 0; i < OWN; ++i) totals[r * OWN + i] = 0.0f;
  maxima[r] = -3.4e38f;
  sums[r] = 0.0f;
}

for (int block = first_key; block < key_end; block += 16) {
  int others[4];
  float weights[ROW_FRAGMENTS * 4];
  UNROLL for (int j = 0; j < 4; ++j)
    others[j] = row_at(key_rows, block + j / 2 * 8 + place.column + j % 2, key_end);
  UNROLL for (int j = 0; j < 4; j += 2) {
    if (block + 4 * j < key_end)
      dot_rows(weights + j, 4, own, head_rows(k, keys, heads, size, head), others + j, place);
  }
  UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r) {
    float most = maxima[r];
    UNROLL for (int j = 0; j < 4; ++j) {
      if (rows[r] < 0 || others[j] < 0) continue;
      weights[r * 4 + j] =
          scored(weights[r * 4 + j], as_type<float>(scale), bias, rows[r], others[j]);
      most = max(most, weights[r * 4 + j]);
    }
    most = max_of_row(most);
    const float shrink = exp2(maxima[r] - most);
    maxima[r] = most;
    sums[r] *= shrink;
    UNROLL for (int i = 0; i < OWN; ++i) totals[r * OWN + i] *= shrink;
    UNROLL for (int j = 0; j < 4; ++j) {
      const float weight = rows[r] < 0 || others[j] < 0 ? 0.0f : exp2(weights[r * 4 + j] - most);
      sums[r] += weight;
      weights[r * 4 + j] =
          weight * dropout_factor(seed, threshold, gain, first + 8 * r + place.row, heads, head,
                                  block + j / 2 * 8 + place.column + j % 2);
    }
  }
  UNROLL for (int j = 0; j < 4; j += 2) {
    if (block + 4 * j < key_end)
      add_rows(totals, weights + j, 4, head_rows(v, keys, heads, size, head),
               row_at(key_rows, block + 4 * j + place.row, key_end), place);
  }
}

UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r) {
  const float sum = sum_of_row(sums[r]), inverse = first_key < key_end ? 1.0f / sum : 0.0f;
  if (rows[r] < 0) continue;
  store_head(out + at(rows[r], heads, head) * size, size, totals + r * OWN, inverse, place);
  if (place.column == 0) {
    saved[2 * at(rows[r], heads, head)] = first_key < key_end ? maxima[r] : 0.0f;
    saved[2 * at(rows[r], heads, head) + 1] = inverse;
  }
}
