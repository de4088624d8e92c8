// Attention and its gradient as lazy MLX primitives.
#include "bind/checks.h"

namespace lattice {
namespace {

using SegmentArrays = std::tuple<array, array>;                     // offsets, indices
using BiasArrays = std::optional<std::tuple<array, array, array>>;  // table, both sides' cells
using Options = std::tuple<float, BiasArrays, DroppingFields>;

// Where each input stands among a launch's views.
enum { kQ, kK, kV, kQueries, kKeys = kQueries + 2, kBias = kKeys + 2, kSeed = kBias + 3, kRest };

Heads heads_of(const View& x) { return {x, x.rows, {x.strides[0], x.strides[1], x.strides[2]}}; }

// The checked inputs of either pass, and all of its arguments that are not arrays.
struct Problem {
  Problem(const array& q, const array& k, const array& v, const SegmentArrays& queries,
          const SegmentArrays& keys, const Options& options) {
    const auto& [scale, bias, dropping] = options;
    const auto& [query_offsets, query_rows] = queries;
    const auto& [key_offsets, key_rows] = keys;
    require(q.ndim() == 3 && k.ndim() == 3 && q.shape(2) > 0, "expected rows, heads and channels");
    expect(k, {k.shape(0), q.shape(1), q.shape(2)}, q.dtype());
    expect(v, k.shape(), q.dtype());
    require(segment_count(query_offsets, query_rows) == segment_count(key_offsets, key_rows),
            "expected as many segments of keys as of queries");
    fixed.type = type_of(q), fixed.heads = q.shape(1), fixed.size = q.shape(2), fixed.scale = scale;
    inputs = {q, k, v, query_offsets, query_rows, key_offsets, key_rows, {}, {}, {}, {}};
    if (bias) {
      const auto& [table, query_cells, key_cells] = *bias;
      require(table.ndim() == 2 && query_cells.ndim() == 2 && query_cells.shape(1) > 0,
              "expected a matrix of biases and one of cells");
      const int axes = query_cells.shape(1), bins = table.shape(1) / axes;
      require(bins % 2 == 1, "expected an odd number of biases for each axis");
      expect(table, {q.shape(1), axes * bins}, mx::float32);
      expect(query_cells, {q.shape(0), axes}, mx::int32);
      expect(key_cells, {k.shape(0), axes}, mx::int32);
      inputs[kBias] = table, inputs[kBias + 1] = query_cells, inputs[kBias + 2] = key_cells;
      fixed.bias.axes = axes, fixed.bias.bins = bins;
    }
    fixed.dropping = dropping_of(dropping, inputs[kSeed]);
  }

  // The result and the saved softmax follow the inputs in both passes.
  static Attention bound(Attention a, const Views& v) {
    a.q = heads_of(v[kQ]), a.k = heads_of(v[kK]), a.v = heads_of(v[kV]);
    a.queries = segments_of(v[kQueries], v[kQueries + 1]);
    a.keys = segments_of(v[kKeys], v[kKeys + 1]);
    a.bias.table = v[kBias], a.bias.query_cells = v[kBias + 1], a.bias.key_cells = v[kBias + 2];
    a.dropping.seed = v[kSeed], a.out = heads_of(v[kRest]), a.softmax = v[kRest + 1];
    return a;
  }

  std::vector<Optional> inputs;
  Attention fixed{};
};

Arrays attention(const array& q, const array& k, const array& v, const SegmentArrays& queries,
                 const SegmentArrays& keys, const Options& options) {
  const Problem problem(q, k, v, queries, keys, options);
  return launch("Attention", problem.inputs, {q.shape(), {q.shape(0), 2 * q.shape(1)}},
                {q.dtype(), mx::float32},
                [fixed = problem.fixed](const KernelSet& kernels, const Views& views) {
                  kernels.attention(Problem::bound(fixed, views));
                });
}

Arrays attention_gradient(const array& q, const array& k, const array& v, const array& out,
                          const array& softmax, const array& grad, const SegmentArrays& queries,
                          const SegmentArrays& keys, const Options& options) {
  Problem problem(q, k, v, queries, keys, options);
  expect(out, q.shape(), q.dtype());
  expect(softmax, {q.shape(0), 2 * q.shape(1)}, mx::float32);
  expect(grad, q.shape(), q.dtype());
  problem.inputs.insert(problem.inputs.end(), {out, softmax, grad});
  const mx::Shape by_edge{length(std::get<1>(keys)), q.shape(1), q.shape(2)};
  const int entries = problem.fixed.bias.axes * problem.fixed.bias.bins;
  const Body body = [fixed = problem.fixed](const KernelSet& kernels, const Views& views) {
    const View* own = &views[kRest + 2];
    kernels.attention_gradient({.forward = Problem::bound(fixed, views),
                                .grad = heads_of(own[0]),
                                .by_q = own[1],
                                .by_k = own[2],
                                .by_v = own[3],
                                .by_table = own[4]});
  };
  return launch("AttentionGradient", problem.inputs,
                {q.shape(), by_edge, by_edge, {q.shape(1), entries}},
                {q.dtype(), q.dtype(), q.dtype(), mx::float32}, body);
}

}  // namespace

void bind_attention(nb::module_& m) {
  m.def("attention", attention);
  m.def("attention_gradient", attention_gradient);
}

}  // namespace lattice
