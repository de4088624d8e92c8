// Attention inside segments, with a running softmax: one block of scores exists at a time.
#pragma once

#include "kernels/attention_blocks.h"

namespace lattice {
namespace {

// Turns a block's scores into weights, and brings what has been summed to the new maxima.
template <int V>
LATTICE_INLINE void advance_softmax(const Block& block, float* scores, float* maxima, float* sums,
                                    float* totals) {
  const int64_t end = length(block.keys) * kQueryBlock;
  Vec<> most[V], sum[V], shrink[V];
  LATTICE_UNROLL for (int v = 0; v < V; ++v) most[v] = load(maxima + v * kLanes), sum[v] = Vec<>{};
  for (int64_t j = 0; j < end; j += kQueryBlock)
    LATTICE_UNROLL for (int v = 0; v < V; ++v) most[v] =
        larger(load(scores + j + v * kLanes), most[v]);
  for (int64_t j = 0; j < end; j += kQueryBlock) LATTICE_UNROLL for (int v = 0; v < V; ++v) {
      const Vec<> weight = power_of_two(load(scores + j + v * kLanes) - most[v]);
      store(scores + j + v * kLanes, weight);
      sum[v] += weight;
    }
  LATTICE_UNROLL for (int v = 0; v < V; ++v) {
    shrink[v] = power_of_two(load(maxima + v * kLanes) - most[v]);
    store(maxima + v * kLanes, most[v]);
    store(sums + v * kLanes, load(sums + v * kLanes) * shrink[v] + sum[v]);
  }
  for (int64_t c = 0, size = block.a.size; c < size; ++c, totals += kQueryBlock)
    LATTICE_UNROLL for (int v = 0; v < V; ++v)
        store(totals + v * kLanes, load(totals + v * kLanes) * shrink[v]);
}

void attend(const Attention& a, const Share& share, int64_t head) {
  const int64_t pitch = round_up(a.size, kLanes), count = length(share.queries);
  const int64_t padded = round_up(count, kQueryBlock);
  float *queries, *totals, *maxima, *sums, *rows, *keys, *values, *scores;
  carve([&](auto take) {
    queries = take(padded * pitch), totals = take(padded * pitch);  // [block][channel][query]
    maxima = take(padded), sums = take(padded), rows = take(kQueryBlock * pitch);
    keys = take(kKeyBlock * pitch), values = take(kKeyBlock * pitch);
    scores = take(kKeyBlock * kQueryBlock);
  });
  const auto block_at = [&](int64_t i) {
    return piece_of(share.queries, share.queries.begin + i, kQueryBlock);
  };
  for (int64_t i = 0; i < count; i += kQueryBlock) {
    const int64_t filled = round_up(length(block_at(i)), kLanes);
    fetch(a, a.q, a.queries, block_at(i), head, rows, filled, pitch);
    transpose(rows, pitch, filled, pitch, a.scale * kLog2E, queries + i * pitch, kQueryBlock);
  }
  memset(totals, 0, padded * pitch * sizeof(float));
  for (int64_t i = 0; i < padded; ++i) maxima[i] = kLowest, sums[i] = 0;

  for (int64_t first = share.keys.begin; first < share.keys.end; first += kKeyBlock) {
    const Range edges = piece_of(share.keys, first, kKeyBlock);
    fetch(a, a.k, a.keys, edges, head, keys, round_up(length(edges), 4), pitch);
    fetch(a, a.v, a.keys, edges, head, values, length(edges), pitch);
    for (int64_t i = 0; i < count; i += kQueryBlock) {
      const Block block{a, head, pitch, block_at(i), edges};
      block.score(keys, queries + i * pitch, scores);
      if (a.bias.table) block.add_bias(scores);
      with_count<kTileVectors>(block.vectors(), [&]<int V>() {
        advance_softmax<V>(block, scores, maxima + i, sums + i, totals + i * pitch);
      });
      if (a.dropping.seed)
        block.for_factors(
            [&](int64_t at, Vec<> by) { store(scores + at, load(scores + at) * by); });
      block.add_by_query(values, scores, totals + i * pitch);
    }
  }

  const bool has_keys = length(share.keys) > 0;
  for (int64_t i = 0; i < count; i += kQueryBlock) {
    const Range edges = block_at(i);
    transpose(totals + i * pitch, kQueryBlock, pitch, round_up(length(edges), kLanes), 1, rows,
              pitch);
    for (int64_t r = 0; r < length(edges); ++r) {
      const float inverse = has_keys ? 1 / sums[i + r] : 0;
      for (float *x = rows + r * pitch, *end = x + pitch; x < end; x += kLanes)
        store(x, load(x) * inverse);
      if (const int32_t row = a.queries.indices[edges.begin + r]; present(row, a.q.rows)) {
        float* saved = a.softmax + 2 * (row * a.heads + head);
        saved[0] = has_keys ? maxima[i + r] : 0, saved[1] = inverse;
      }
    }
    put(a, rows, pitch, a.queries.indices, edges, head, a.out.data);
  }
}

void attention(const Attention& a) {
  if (a.q.rows == 0 || a.heads == 0) return;
  clear_unless_covered(a, a.out.data, a.heads * a.size * bytes_of(a.type));
  clear_unless_covered(a, a.softmax, 2 * a.heads * sizeof(float));
  const Shares shares(a, [&](int64_t segment, auto add) {
    const Range queries = edges_of(a.queries, segment), keys = edges_of(a.keys, segment);
    for (int64_t first = queries.begin; first < queries.end; first += kQueryChunk)
      add({piece_of(queries, first, kQueryChunk), keys});
  });
  shares.run([&](const Share& share, int64_t head, int64_t) { attend(a, share, head); });
}

}  // namespace
}  // namespace lattice
