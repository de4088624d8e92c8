// Attention's gradients. The weights are worked out again, a block at a time.
#pragma once

#include "kernels/attention_blocks.h"

namespace lattice {
namespace {

class AttentionBackward {
 public:
  AttentionBackward(const AttentionGradient& g, const Share& share, int64_t head, double* by_table)
      : g(g),
        a(g.forward),
        share(share),
        head(head),
        pitch(round_up(a.size, kLanes)),
        key_floats(share.by_key ? round_up(length(share.keys), 4) * pitch : 0),
        by_table(by_table) {
    const int64_t padded = round_up(lesser(length(share.queries), kQueryChunk), kQueryBlock);
    carve([&](auto take) {
      const int64_t floats = padded * pitch;
      query_rows = take(floats), grad_rows = take(floats), by_queries = take(floats);
      query_columns = take(floats), grad_columns = take(floats);
      maxima = take(padded), inverses = take(padded), dots = take(padded);
      keys = take(kKeyBlock * pitch), values = take(kKeyBlock * pitch);
      weights = take(kKeyBlock * kQueryBlock), slopes = take(kKeyBlock * kQueryBlock);
      by_keys = take(key_floats), by_values = take(key_floats);
    });
  }

  void run() {
    memset(by_keys, 0, key_floats * sizeof(float));
    memset(by_values, 0, key_floats * sizeof(float));
    for (int64_t first = share.queries.begin; first < share.queries.end; first += kQueryChunk) {
      const Range chunk = piece_of(share.queries, first, kQueryChunk);
      load_queries(chunk);
      for (int64_t key = share.keys.begin; key < share.keys.end; key += kKeyBlock) {
        const Range edges = piece_of(share.keys, key, kKeyBlock);
        fetch(a, a.k, a.keys, edges, head, keys, round_up(length(edges), 4), pitch);
        fetch(a, a.v, a.keys, edges, head, values, round_up(length(edges), 4), pitch);
        for (int64_t i = 0; i < length(chunk); i += kQueryBlock)
          visit({a, head, pitch, piece_of(chunk, first + i, kQueryBlock), edges}, i);
      }
      for (int64_t i = 0; share.by_query && i < length(chunk); i += kQueryBlock) {
        const Range edges = piece_of(chunk, first + i, kQueryBlock);
        transpose(by_queries + i * pitch, kQueryBlock, pitch, round_up(length(edges), kLanes),
                  a.scale, query_rows, pitch);
        put(a, query_rows, pitch, a.queries.indices, edges, head, g.by_q);
      }
    }
    if (!share.by_key) return;
    for (int64_t i = 0; i < key_floats; i += kLanes)
      store(by_keys + i, load(by_keys + i) * a.scale);
    put(a, by_keys, pitch, nullptr, share.keys, head, g.by_k);
    put(a, by_values, pitch, nullptr, share.keys, head, g.by_v);
  }

 private:
  void load_queries(Range chunk) {
    const int64_t count = length(chunk), filled = round_up(count, kLanes);
    fetch(a, a.out, a.queries, chunk, head, query_rows, filled, pitch);
    fetch(a, g.grad, a.queries, chunk, head, grad_rows, filled, pitch);
    for (int64_t r = 0; r < filled; ++r) {
      Vec<> dot{};
      for (int64_t c = r * pitch; c < (r + 1) * pitch; c += kLanes)
        dot += load(query_rows + c) * load(grad_rows + c);
      dots[r] = sum_of_lanes(dot), maxima[r] = inverses[r] = 0;
      const int32_t row = r < count ? a.queries.indices[chunk.begin + r] : -1;
      if (!present(row, a.q.rows)) continue;
      const float* saved = a.softmax + 2 * (row * a.heads + head);
      maxima[r] = saved[0], inverses[r] = saved[1];
    }
    fetch(a, a.q, a.queries, chunk, head, query_rows, filled, pitch);
    for (int64_t i = 0; i < count; i += kQueryBlock) {
      const int64_t rows = lesser(kQueryBlock, filled - i), at = i * pitch;
      transpose(query_rows + at, pitch, rows, pitch, a.scale * kLog2E, query_columns + at,
                kQueryBlock);
      transpose(grad_rows + at, pitch, rows, pitch, 1, grad_columns + at, kQueryBlock);
    }
    memset(by_queries, 0, round_up(count, kQueryBlock) * pitch * sizeof(float));
  }

  // `i` is where the block's queries stand in the chunk.
  void visit(const Block& block, int64_t i) {
    float *const weights = this->weights, *const slopes = this->slopes;
    const auto drop = [&](float* x) {
      if (a.dropping.seed)
        block.for_factors([&](int64_t at, Vec<> by) { store(x + at, load(x + at) * by); });
    };
    block.score(keys, query_columns + i * pitch, weights);
    block.score(values, grad_columns + i * pitch, slopes);
    if (a.bias.table) block.add_bias(weights);
    drop(slopes);
    const int64_t end = length(block.keys) * kQueryBlock;
    for (int64_t lane = 0; lane < length(block.queries); lane += kLanes) {
      const Vec<> most = load(maxima + i + lane), inverse = load(inverses + i + lane);
      const Vec<> dot = load(dots + i + lane);
      _Pragma("GCC unroll 4") for (int64_t at = lane; at < end; at += kQueryBlock) {
        const Vec<> weight = power_of_two(load(weights + at) - most) * inverse;
        store(weights + at, weight);
        store(slopes + at, weight * (load(slopes + at) - dot));
      }
    }
    if (by_table) block.for_offsets([&](int64_t at, int64_t to) { by_table[to] += slopes[at]; });
    if (share.by_query) block.add_by_query(keys, slopes, by_queries + i * pitch);
    if (!share.by_key) return;
    drop(weights);
    const int64_t first = (block.keys.begin - share.keys.begin) * pitch;
    block.add_by_key(slopes, query_rows + i * pitch, by_keys + first);
    block.add_by_key(weights, grad_rows + i * pitch, by_values + first);
  }

  const AttentionGradient& g;
  const Attention& a;
  const Share share;
  const int64_t head, pitch, key_floats;
  double* const by_table;
  float *query_rows, *grad_rows;                     // [query][channel]
  float *query_columns, *grad_columns, *by_queries;  // [block][channel][query]
  float *maxima, *inverses, *dots;                   // [query]
  float *keys, *values, *by_keys, *by_values;        // [key][channel]
  float *weights, *slopes;                           // [key][query]
};

void attention_gradient(const AttentionGradient& g) {
  const Attention& a = g.forward;
  if (a.heads == 0) return;
  clear_unless_covered(a, g.by_q, a.heads * a.size * bytes_of(a.type));
  const auto pairs = [&](int64_t s) {
    return double(length(edges_of(a.queries, s))) * length(edges_of(a.keys, s));
  };
  double total = 0;
  for (int64_t s = 0; s < a.queries.count; ++s) total += pairs(s) * a.heads;
  // A segment that would keep the other threads waiting is cut up, once by queries and once by
  // keys. That takes seven products for five, and leaves the order of every sum as it is.
  const double most = a.bias.table ? total : 1.4 * total / thread_count();
  const Shares shares(a, [&](int64_t s, auto add) {
    const Range queries = edges_of(a.queries, s), keys = edges_of(a.keys, s);
    if (pairs(s) <= most || pairs(s) < 1 << 18) return add({queries, keys});
    for (int64_t first = keys.begin; first < keys.end; first += 8 * kKeyBlock)
      add({queries, piece_of(keys, first, 8 * kKeyBlock), false, true});
    for (int64_t first = queries.begin; first < queries.end; first += kQueryChunk)
      add({piece_of(queries, first, kQueryChunk), keys, true, false});
  });
  const int64_t entries = a.bias.table ? a.bias.axes * a.bias.bins : 0;
  const Buffer parts(shares.tasks() * entries * sizeof(double));
  shares.run([&](const Share& share, int64_t head, int64_t task) {
    double* by_table = entries ? parts.as<double>() + task * entries : nullptr;
    if (by_table) memset(by_table, 0, entries * sizeof(double));
    AttentionBackward(g, share, head, by_table).run();
  });
  for (int64_t entry = 0; entry < a.heads * entries; ++entry) {
    double sum = 0;
    for (int64_t at = entry; at < shares.tasks() * entries; at += a.heads * entries)
      sum += parts.as<double>()[at];
    g.by_table[entry] = float(sum);
  }
}

}  // namespace
}  // namespace lattice
