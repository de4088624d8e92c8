// What attention's two passes share. A block of scores is stored key by key, with the queries
// across the lanes, so a softmax needs no sum across lanes and any head size fills the vectors.
#pragma once

#include "kernels/math.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace lattice {
namespace {

constexpr int64_t kQueryBlock = kTileVectors * kLanes, kKeyBlock = 64;
constexpr int64_t kQueryChunk = 256;  // the queries that share one copy of each key block

LATTICE_INLINE int64_t length(Range range) { return range.end - range.begin; }

LATTICE_INLINE Range piece_of(Range whole, int64_t begin, int64_t most) {
  return {begin, lesser(begin + most, whole.end)};
}

// Hands out parts of this thread's scratch space; `lay_out` runs twice, first to measure.
template <class F>
LATTICE_INLINE void carve(F lay_out) {
  int64_t used = 0;
  lay_out([&](int64_t floats) -> float* { return used += round_up(floats, 16), nullptr; });
  float* next = scratch(used);
  lay_out([&](int64_t floats) { return (next += round_up(floats, 16)) - round_up(floats, 16); });
}

// One head of some edges' rows as floats, with zeros up to `padded` rows and `pitch` channels.
void fetch(const Attention& a, const Heads& x, const Segments& segments, Range edges, int64_t head,
           float* to, int64_t padded, int64_t pitch) {
  const int64_t size = a.size, count = length(edges), step = x.strides[2], by_row = x.strides[0];
  const int32_t* rows = segments.indices + edges.begin;
  if (size < pitch) memset(to, 0, count * pitch * sizeof(float));
  memset(to + count * pitch, 0, (padded - count) * pitch * sizeof(float));
  with_type(a.type, [&]<class T>() {
    const T* first = static_cast<const T*>(x.data) + head * x.strides[1];
    for (int64_t i = 0; i < count; ++i, to += pitch) {
      if (i + 8 < count) prefetch_row(first + rows[i + 8] * by_row, size);
      if (!present(rows[i], x.rows))
        memset(to, 0, size * sizeof(float));
      else if (step == 1)
        convert(first + rows[i] * by_row, to, size);
      else
        for (int64_t c = 0; c < size; ++c) to[c] = scalar(first + rows[i] * by_row + c * step);
    }
  });
}

// The reverse, into a contiguous array: at the edges' rows, or with no indices at the edges.
void put(const Attention& a, const float* from, int64_t pitch, const int32_t* indices, Range edges,
         int64_t head, void* out) {
  const int64_t size = a.size, heads = a.heads, rows = a.q.rows;
  with_type(a.type, [&]<class T>() {
    for (int64_t e = edges.begin; e < edges.end; ++e, from += pitch)
      if (!indices || present(indices[e], rows))
        convert(from, static_cast<T*>(out) + ((indices ? indices[e] : e) * heads + head) * size,
                size);
  });
}

// c[r][j] (+)= sum over k of a[r * a_row + k * a_step] * b[k * b_step + j], for V vectors of j.
// The rows are rounded up to a multiple of four at most.
template <int V, bool kAdd>
LATTICE_INLINE void multiply_rows(int64_t rows, const float* a, int64_t a_row, int64_t a_step,
                                  const float* b, int64_t b_step, int64_t depth, float* c,
                                  int64_t c_row) {
  constexpr int kUnit = 2 * V <= kTileVectors ? 4 : 2;
  const auto tile = [&]<int R>() __attribute__((always_inline)) {
    Vec<> sum[R][V];
    LATTICE_UNROLL for (int i = 0; i < R * V; ++i) sum[i / V][i % V] = Vec<>{};
    LATTICE_UNROLL_DEPTH for (int64_t k = 0; k < depth; ++k) {
      Vec<> right[V];
      LATTICE_UNROLL for (int v = 0; v < V; ++v) right[v] = load(b + k * b_step + v * kLanes);
      LATTICE_UNROLL for (int r = 0; r < R; ++r) {
        const Vec<> left = splat(a[r * a_row + k * a_step]);
        LATTICE_UNROLL for (int v = 0; v < V; ++v) sum[r][v] += left * right[v];
      }
    }
    LATTICE_UNROLL for (int i = 0; i < R * V; ++i) {
      float* out = c + i / V * c_row + i % V * kLanes;
      store(out, kAdd ? load(out) + sum[i / V][i % V] : sum[i / V][i % V]);
    }
    a += R * a_row, c += R * c_row;
  };
  int64_t units = ceil_div(rows, kUnit);
  for (; units >= 3 && units != 4; units -= 3) tile.template operator()<3 * kUnit>();
  for (; units >= 2; units -= 2) tile.template operator()<2 * kUnit>();
  if (units) tile.template operator()<kUnit>();
}

// One block of queries against one of keys, for one head.
struct Block {
  const Attention& a;
  int64_t head, pitch;
  Range queries, keys;

  int64_t vectors() const { return ceil_div(length(queries), kLanes); }

  // scores[key][query] = rows[key] . columns[:][query]
  __attribute__((noinline)) void score(const float* rows, const float* columns,
                                       float* scores) const {
    with_count<kTileVectors>(vectors(), [&]<int V>() {
      multiply_rows<V, false>(length(keys), rows, pitch, 1, columns, kQueryBlock, a.size, scores,
                              kQueryBlock);
    });
  }

  // columns[channel][query] += sum over keys of rows[key][channel] * weights[key][query]
  __attribute__((noinline)) void add_by_query(const float* rows, const float* weights,
                                              float* columns) const {
    with_count<kTileVectors>(vectors(), [&]<int V>() {
      multiply_rows<V, true>(a.size, rows, 1, pitch, weights, kQueryBlock, length(keys), columns,
                             kQueryBlock);
    });
  }

  // sums[key][channel] += sum over queries of weights[key][query] * rows[query][channel]
  __attribute__((noinline)) void add_by_key(const float* weights, const float* rows,
                                            float* sums) const {
    for (int64_t c = 0; c < pitch; c += kQueryBlock)
      with_count<kTileVectors>((pitch - c) / kLanes, [&]<int V>() {
        multiply_rows<V, true>(length(keys), weights, kQueryBlock, 1, rows + c, pitch,
                               length(queries), sums + c, pitch);
      });
  }

  // Calls visit(position in the block, entry of the head's bias table) for each pair and axis.
  template <class F>
  LATTICE_INLINE void for_offsets(F visit) const {
    const PositionBias& by = a.bias;
    const int64_t count = length(queries), reach = by.bins / 2;
    const auto cell = [&](const int32_t* cells, int32_t row, int64_t rows, int64_t axis) {
      return present(row, rows) ? int64_t(cells[row * by.axes + axis]) : 0;
    };
    for (int64_t axis = 0; axis < by.axes; ++axis) {
      int64_t own[kQueryBlock];
      for (int64_t i = 0; i < count; ++i)
        own[i] = cell(by.query_cells, a.queries.indices[queries.begin + i], a.q.rows, axis);
      for (int64_t j = 0; j < length(keys); ++j) {
        const int64_t other = cell(by.key_cells, a.keys.indices[keys.begin + j], a.k.rows, axis);
        for (int64_t i = 0; i < count; ++i)
          visit(j * kQueryBlock + i,
                axis * by.bins + reach + greater(-reach, lesser(own[i] - other, reach)));
      }
    }
  }

  void add_bias(float* scores) const {
    const float* table = a.bias.table + head * a.bias.axes * a.bias.bins;
    for_offsets([&](int64_t at, int64_t entry) { scores[at] += kLog2E * table[entry]; });
  }

  // Calls visit(position in the block, a vector of dropout's factors).
  template <class F>
  LATTICE_INLINE void for_factors(F visit) const {
    for (int64_t i = 0; i < length(queries); i += kLanes) {
      const BitVec<> edges = (BitVec<>)lane_numbers() + uint32_t(queries.begin + i);
      const Draws draws = Draws::of(edges * uint32_t(a.heads) + uint32_t(head), a.dropping.seed);
      for (int64_t j = 0; j < length(keys); ++j)
        visit(j * kQueryBlock + i, draws.factor(BitVec<>{} + uint32_t(keys.begin + j), a.dropping));
    }
  }
};

// A task's share of one segment.
struct Share {
  Range queries, keys;
  bool by_query = true, by_key = true;  // which gradients it gives
};

// `list(segment, add)` adds a segment's shares. Each of them is run once for each head.
class Shares {
 public:
  template <class F>
  Shares(const Attention& a, F list)
      : heads_(a.heads), count_(counted(a, list)), shares_(count_ * sizeof(Share)) {
    Share* next = shares_.as<Share>();
    double work = 1;
    for (int64_t s = 0; s < a.queries.count; ++s)
      list(s, [&](const Share& share) {
        *next++ = share;
        work += double(length(share.queries) + 16) * (length(share.keys) + 16) * (a.size + 8);
      });
    grain_ = greater(1, int64_t(1e6 * count_ / work));
  }

  int64_t tasks() const { return count_ * heads_; }

  // Calls body(share, head, task).
  template <class F>
  void run(F body) const {
    parallel_ranges(tasks(), grain_, [&](int64_t begin, int64_t end) {
      for (int64_t t = begin; t < end; ++t) body(shares_.as<Share>()[t / heads_], t % heads_, t);
    });
  }

 private:
  template <class F>
  static int64_t counted(const Attention& a, F list) {
    int64_t count = 0;
    for (int64_t s = 0; s < a.queries.count; ++s) list(s, [&](const Share&) { ++count; });
    return count;
  }

  const int64_t heads_, count_;
  const Buffer shares_;
  int64_t grain_;
};

// Clears a result of which some rows are in no segment.
void clear_unless_covered(const Attention& a, void* out, int64_t row_bytes) {
  if (a.queries.edges < a.q.rows) memset(out, 0, a.q.rows * row_bytes);
}

}  // namespace
}  // namespace lattice
