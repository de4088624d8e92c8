// Attention and the row-wise kernels against plain loops, on sizes that leave ragged vectors.
#include <algorithm>
#include <numeric>

#include "check/values.h"

namespace {

void check_attention(const KernelSet& set, Type type, int size) {
  const int rows = 90, heads = 2, cols = heads * size;
  const float scale = 0.5f / size, slack = type == Type::f32 ? 1e-4f : 0.05f;
  Values q(type, rows, cols), k(type, rows, cols), v(type, rows, cols), grad(type, rows, cols);
  Rows offsets{0, 70, 70, 73, 85}, key_offsets{0, 67, 70, 70, 75}, queries(85), keys(75);
  std::iota(queries.rbegin(), queries.rend(), 0);
  for (int32_t& key : keys) key = draw(0, rows - 1);
  Values out(type, rows, cols), by_q(type, rows, cols), by_k(type, 75, cols), by_v(type, 75, cols);
  std::vector<float> softmax(2 * rows * heads);
  const auto heads_of = [&](Values& x) { return Heads{x.data(), rows, {cols, size, 1}}; };
  const Attention a{.type = type,
                    .heads = heads,
                    .size = size,
                    .q = heads_of(q),
                    .k = heads_of(k),
                    .v = heads_of(v),
                    .queries = {offsets.data(), queries.data(), 4, 85},
                    .keys = {key_offsets.data(), keys.data(), 4, 75},
                    .scale = scale,
                    .out = heads_of(out),
                    .softmax = softmax.data()};
  set.attention(a);
  set.attention_gradient({a, heads_of(grad), by_q.data(), by_k.data(), by_v.data(), nullptr});

  std::vector<std::vector<float>> want(4, std::vector<float>(rows * cols));
  for (int s = 0; s < 4; ++s)
    for (int e = offsets[s] * heads; e < offsets[s + 1] * heads; ++e) {
      const int i = queries[e / heads], first = e % heads * size, last = first + size;
      float weights[75], slopes[75];
      const float total = sum(key_offsets[s], key_offsets[s + 1], [&](int j) {
        slopes[j] = sum(first, last, [&](int c) { return grad(i, c) * v(keys[j], c); });
        return weights[j] = std::exp(
                   scale * sum(first, last, [&](int c) { return q(i, c) * k(keys[j], c); }));
      });
      const float mean = sum(key_offsets[s], key_offsets[s + 1],
                             [&](int j) { return (weights[j] /= total) * slopes[j]; });
      for (int j = key_offsets[s]; j < key_offsets[s + 1]; ++j)
        for (int c = first; c < last; ++c) {
          const float slope = scale * weights[j] * (slopes[j] - mean);
          want[0][i * cols + c] += weights[j] * v(keys[j], c);
          want[1][i * cols + c] += slope * k(keys[j], c);
          want[2][j * cols + c] += slope * q(i, c);
          want[3][j * cols + c] += weights[j] * grad(i, c);
        }
    }
  for (int n = 0; Values* got : {&out, &by_q, &by_k, &by_v})
    got->expect([&, n = n++](int r, int c) { return want[n][r * cols + c]; }, slack);
}

void check_rowwise(const KernelSet& set, Type type, int cols) {
  const int rows = 70;
  Values x(type, rows, cols), grad(type, rows, cols), y(type, rows, cols);
  set.activate({type, Activation::gelu, {}, x, nullptr, nullptr, y.data()});
  y.expect([&](int r, int c) { return x(r, c) * std::erfc(-x(r, c) / std::sqrt(2.0f)) / 2; },
           1e-6f);
  set.activate({type, Activation::tanh, {}, x, nullptr, grad.data(), y.data()});
  y.expect([&](int r, int c) { return grad(r, c) / std::pow(std::cosh(x(r, c)), 2); }, 1e-6f);

  const auto squares = [&](int r) {
    return sum(0, cols, [&](int c) { return x(r, c) * x(r, c); });
  };
  const RowNorm norm{type, x, nullptr, nullptr, 1, false, y.data()};
  set.row_norm(norm);
  y.expect([&](int r, int c) { return x(r, c) / std::sqrt(squares(r) / cols + 1); }, 1e-6f);
  Values by_scale(Type::f32, 1, cols), by_shift(Type::f32, 1, cols), losses(Type::f32, rows, 1);
  set.row_norm_gradient({norm, grad.data(), by_scale.wide.data(), by_shift.wide.data()});
  by_shift.expect([&](int, int c) { return sum(0, rows, [&](int r) { return grad(r, c); }); });

  const auto total = [&](int r) { return sum(0, cols, [&](int c) { return std::exp(x(r, c)); }); };
  set.softmax({type, x, nullptr, false, y.data()});
  y.expect([&](int r, int c) { return std::exp(x(r, c)) / total(r); }, 1e-6f);
  Rows labels(rows);
  for (int32_t& label : labels) label = draw(-1, cols - 1);
  set.cross_entropy({.type = type,
                     .logits = x,
                     .labels = labels.data(),
                     .ignored = -1,
                     .losses = losses.wide.data()});
  losses.expect(
      [&](int r, int) { return labels[r] < 0 ? 0 : std::log(total(r)) - x(r, labels[r]); }, 1e-5f);

  const uint32_t seed[2] = {1, 2};
  set.dropout({type, x, {seed, 1u << 31, 2}, false, y.data()});
  y.expect([&](uint32_t r, uint32_t c) {
    const uint32_t drawn =
        scramble(scramble(c + scramble(scramble(r) ^ 1)) ^ scramble(r * 0x9e3779b9u + 2));
    return drawn >> 31 ? 2 * x(r, c) : 0;
  });
}

}  // namespace

void check_transformer(const KernelSet& set) {
  for (const Type type : {Type::f32, Type::f16, Type::bf16})
    for (const int size : {1, 16, 21, 70})
      check_attention(set, type, size), check_rowwise(set, type, size);
}
