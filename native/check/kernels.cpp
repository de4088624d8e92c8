// Inputs are small integers, so every float32 sum is exact and only the last rounding remains.
// Tables hold wild row numbers too, which a kernel must treat as absent.
#include <algorithm>

#include "check/values.h"

namespace {

void check_convolution(const KernelSet& set, Type type, int rows, int taps, int groups, int in,
                       int out) {
  Values x(type, 41, groups * in), weight(type, groups * out * taps, in),
      bias(Type::f32, 1, groups * out);
  Values y(type, rows, groups * out), by_weight(Type::f32, weight.rows, in);
  const Rows table = wild_rows(taps * rows, x.rows);
  set.gather_outer({type, x, y, {table.data(), taps}, groups, by_weight.wide.data()});
  by_weight.expect([&](int filter, int i) {
    const int o = filter / taps;
    return sum(0, rows, [&](int r) {
      return y(r, o) * x(table[filter % taps * rows + r], o / out * in + i);
    });
  });
  GatherGemm product{type,
                     x,
                     {table.data(), taps},
                     groups,
                     weight.data(),
                     {taps * in, in, 1},
                     {.bias = bias.wide.data()},
                     y};
  const auto biased = [&](int r, int o) {
    return bias(0, o) + sum(0, taps * in, [&](int k) {
             return weight(o * taps + k / in, k % in) *
                    x(table[k / in * rows + r], o / out * in + k % in);
           });
  };
  set.gather_gemm(product);
  y.expect(biased);

  Values norm(Type::f32, 3, y.cols), skip(type, rows, y.cols);
  const std::vector<float> var(y.cols, 3.5f);
  const float* mean = norm.wide.data();
  product.epilogue = {bias.wide.data(),  mean,        var.data(), mean + y.cols,
                      mean + 2 * y.cols, skip.data(), 0.5f,       true};
  const auto finished = [&](float value, int r, int o) {
    return std::max((value - norm(0, o)) * norm(1, o) / 2 + norm(2, o) + skip(r, o), 0.0f);
  };
  set.gather_gemm(product);
  y.expect([&](int r, int o) { return finished(biased(r, o), r, o); });
  set.finish({type, skip, product.epilogue, y});
  y.expect([&](int r, int o) { return finished(skip(r, o) + bias(0, o), r, o); });
}

void check_packed(const KernelSet& set, Type type, int in, int out, int bits) {
  constexpr int kRows = 20, kTaps = 2, kGroup = 32;
  const int groups = (in + kGroup - 1) / kGroup, per_word = 32 / bits;
  const int word_count = groups * kGroup / per_word;
  Values x(type, 41, in), y(type, kRows, out);
  Values scales(Type::f32, kTaps * groups, out), biases(Type::f32, kTaps * groups, out);
  std::vector<uint32_t> words(kTaps * word_count * out);
  for (uint32_t& word : words) word = generator() & (bits == 4 ? ~0u : 0x1f1f1f1f);
  const Rows table = wild_rows(kTaps * kRows, x.rows);
  const PackedWeight packed{
      words.data(), scales.wide.data(), biases.wide.data(), bits, kGroup, word_count, groups};
  set.gather_gemm({type, x, {table.data(), kTaps}, 1, nullptr, {}, {}, y, packed});
  y.expect([&](int r, int o) {
    return sum(0, kTaps * in, [&](int k) {
      const int tap = k / in, i = k % in, group = tap * groups + i / kGroup;
      const uint32_t word = words[(tap * word_count + i / per_word) * out + o];
      const int code = word >> i % per_word * bits & ((1 << bits) - 1);
      return (code * scales(group, o) + biases(group, o)) * x(table[tap * kRows + r], i);
    });
  });
}

void check_rows(const KernelSet& set, Type type, int channels) {
  const int n = 1100;
  Values a(type, n, channels), b(type, n, channels), y(type, n, channels),
      both(type, n, 2 * channels);
  const Rows rows = wild_rows(n, n);
  set.gather_rows({type, {a, rows.data(), 0.5}, y});
  y.expect([&](int r, int c) { return a(rows[r], c, 0.5); });
  set.join_rows({type, JoinOp::maximum, {a, nullptr, 0}, {b, rows.data(), 1}, y});
  y.expect([&](int r, int c) { return std::max(a(r, c), b(rows[r], c, 1)); });
  set.join_rows({type, JoinOp::cat, {a, rows.data(), 0}, {b, nullptr, 0}, both});
  both.expect([&](int r, int c) { return c < channels ? a(rows[r], c) : b(r, c - channels); });
  Values by(Type::f32, 4, channels), sums(Type::f32, 2, channels);
  set.affine({type, a, b.data(), by.wide.data(), true, y});
  y.expect([&](int r, int c) {
    return std::max(0.0f, (a(r, c) - by(0, c)) * by(1, c) + by(2, c) + b(r, c) * by(3, c));
  });
  set.channel_sums({type, a, b, by.wide.data(), sums.wide.data()});
  sums.expect([&](int second, int c) {
    return sum(0, n,
               [&](int r) { return (a(r, c) - by(0, c)) * (second ? b(r, c) - by(1, c) : 1); });
  });
}

// Means are no integers, so these sums round too.
void check_norm(const KernelSet& set, Type type, int channels) {
  for (const int n : {0, 1100}) {
    Values x(type, n, channels), grad(type, n, channels), y(type, n, channels);
    Values by(Type::f32, 2, channels), moments(Type::f32, 2, channels), out(Type::f32, 2, channels);
    float *given = by.wide.data(), *mean = moments.wide.data(), *sums = out.wide.data();
    const int count = std::max(n, 1);
    const auto unit = [&](int r, int c) {
      return (x(r, c) - moments(0, c)) / std::sqrt(moments(1, c) + 0.5f);
    };
    set.normalize({type, x, given, given + channels, grad.data(), given, given + channels, 0.5f,
                   0.25f, false, y, mean, sums, sums + channels});
    out.expect([&](int i, int c) { return 0.75f * by(i, c) + 0.25f * moments(i, c); }, 1e-5f);
    moments.expect(
        [&](int second, int c) {
          return sum(0, n,
                     [&](int r) { return second ? std::pow(x(r, c) - mean[c], 2) : x(r, c); }) /
                 count;
        },
        1e-4f);
    y.expect([&](int r, int c) { return unit(r, c) * by(0, c) + by(1, c) + grad(r, c); }, 1e-4f);
    set.normalize_gradient({type, x, given, mean, grad, 0.5f, y, sums, sums + channels});
    out.expect(
        [&](int shift, int c) {
          return sum(0, n, [&](int r) { return grad(r, c) * (shift ? 1 : unit(r, c)); });
        },
        1e-6f * n);
    y.expect(
        [&](int r, int c) {
          const float through = grad(r, c) - (out(1, c) + unit(r, c) * out(0, c)) / count;
          return through * by(0, c) / std::sqrt(moments(1, c) + 0.5f);
        },
        1e-4f);
  }
}

void check_segments(const KernelSet& set, Type type, int channels) {
  const Rows offsets{0, 0, 3, 4, 700}, indices = wild_rows(700, 9);
  const Segments segments{offsets.data(), indices.data(), 4, 700};
  Values x(type, 9, channels), y(type, 4, channels), weights(Type::f32, 700, 1),
      dots(Type::f32, 700, 1);
  const auto over = [&](int s, auto term) { return sum(offsets[s], offsets[s + 1], term); };
  set.sampled_dot({type, y, x, segments, dots.wide.data()});
  dots.expect([&](int e, int) {
    return sum(0, channels, [&](int c) {
      return y(e < 3 ? 1 : e < 4 ? 2 : 3, c) * x(indices[e], c);
    });
  });
  set.segment_sum({type, x, segments, weights.wide.data(), false, y});
  y.expect([&](int s, int c) {
    return over(s, [&](int e) { return weights(e, 0) * x(indices[e], c); });
  });
  const Rows short_offsets{0, 0, 3, 3, 40};
  set.segment_sum({type, x, {short_offsets.data(), indices.data(), 4, 40}, nullptr, true, y});
  y.expect([&](int s, int c) {
    const int begin = short_offsets[s], end = short_offsets[s + 1];
    return sum(begin, end, [&](int e) { return x(indices[e], c); }) / std::max(end - begin, 1);
  });
  Rows winners(4 * channels), readers = wild_rows(9 * channels, 4);
  set.segment_max({type, x, segments, winners.data(), y});
  y.expect([&](int s, int c) {
    float best = -9;
    for (int e = offsets[s]; e < offsets[s + 1]; ++e) best = std::max(best, x(indices[e], c, -9));
    CHECK(x(winners[s * channels + c], c, -9) == best);
    return best == -9 ? 0 : best;
  });
  set.segment_route({type, x, segments, readers.data(), y});
  y.expect([&](int s, int c) {
    return over(s, [&](int e) {
      return x.has(indices[e]) && readers[indices[e] * channels + c] == s ? x(indices[e], c) : 0;
    });
  });

  Values events(Type::f32, 9, channels), pulled(Type::f32, 4, channels),
      pushed(Type::f32, 9, channels), stored(type, 700, 1);
  const WeightedSegments matrix{segments, stored.data()};
  set.event_product({type,
                     false,
                     {},
                     matrix,
                     {events.data(), false, false, false, 9, channels},
                     4,
                     pulled.wide.data()});
  pulled.expect([&](int s, int c) {
    return over(s, [&](int e) { return stored(e, 0) * events(indices[e], c); });
  });
  set.event_product({type,
                     false,
                     matrix,
                     {},
                     {pulled.data(), false, true, false, 4, channels},
                     9,
                     pushed.wide.data()});
  pushed.expect([&](int t, int c) {
    return sum(0, 4, [&](int s) {
      return over(s, [&](int e) { return indices[e] == t && pulled(s, c) ? stored(e, 0) : 0; });
    });
  });

  Values counted(Type::f32, 4, channels);
  set.event_product({type,
                     true,
                     {},
                     matrix,
                     {events.data(), false, true, false, 9, channels},
                     4,
                     counted.wide.data()});
  counted.expect([&](int s, int c) {
    return over(s, [&](int e) { return events(indices[e], c) ? stored(0, 0) : 0; });
  });

  Rows backwards(700);
  for (int e = 0; e < 700; ++e) backwards[e] = 699 - e;
  const uint8_t fired[4] = {1, 0, 1, 1};
  Values trace(Type::f32, 9, 1), changed(type, 700, 1);
  set.event_update({.type = type,
                    .by_source = {segments, stored.data(), backwards.data()},
                    .events = {fired, true, true, false, 4, 1},
                    .trace = trace.wide.data(),
                    .targets = 9,
                    .low = -1,
                    .high = 2,
                    .out = changed.data()});
  changed.expect([&](int place, int) {
    const int e = 699 - place;
    const auto owns = [&](int s) {
      return fired[s] && segments.offsets[s] <= e && e < segments.offsets[s + 1];
    };
    const bool touched = (owns(0) || owns(2) || owns(3)) && trace.has(indices[e]);
    return touched ? std::clamp<double>(stored(place, 0) + trace(indices[e], 0), -1, 2)
                   : double(stored(place, 0));
  });

  const Rows wild = wild_rows(5, 700);  // no order, so only the sanitizers can judge the result
  set.segment_sum({type, x, {wild.data(), indices.data(), 4, 700}, nullptr, true, y});
}

void check_adam(const KernelSet& set) {
  const int n = 37;
  Values given(Type::f32, 3, n), out(Type::f32, 3, n);
  const std::vector<float> square(n, 2);
  const float rates[] = {0.5f, 0.25f, 2}, *from = given.wide.data();
  float* to = out.wide.data();
  set.adam_step({n, from, from + n, from + 2 * n, square.data(), rates, 0.75f, 0.25f, 0.5f, 0.5f, 1,
                 to, to + n, to + 2 * n});
  out.expect(
      [&](int part, int i) {
        const float grad = given(1, i), mean = 0.75f * given(2, i) + 0.25f * grad;
        const float second = 1 + 0.5f * grad * grad;
        return part == 1   ? mean
               : part == 2 ? second
                           : 0.5f * given(0, i) - 0.25f * mean / (2 * std::sqrt(second) + 1);
      },
      1e-6f);
}

void check_random(const KernelSet& set) {
  const RandomStreams streams{
      50, 400, {1, 2}, 5, {1u << 31, 1u << 30, 1u << 28, 1u << 24, 1u << 16}};
  Rows offsets(51);
  count_connections(streams, offsets.data());
  CHECK(offsets[50] == 9920);  // about half of 20,000, and the same on every CPU
  Rows indices(offsets[50]);
  list_connections(streams, offsets.data(), indices.data());
  Values x(Type::f32, 400, 3), y(Type::f32, 50, 3);
  set.random_product({streams, false, {x.data(), false, false, false, 400, 3}, y.wide.data()});
  y.expect([&](int s, int c) {
    return sum(offsets[s], offsets[s + 1], [&](int e) { return x(indices[e], c); });
  });
  set.random_product({streams, true, {y.data(), false, false, false, 50, 3}, x.wide.data()});
  x.expect([&](int t, int c) {
    return sum(0, 50, [&](int s) {
      return std::binary_search(&indices[offsets[s]], indices.data() + offsets[s + 1], t) * y(s, c);
    });
  });
}

}  // namespace

void check_kernels(const KernelSet& set) {
  for (const Type type : {Type::f32, Type::f16, Type::bf16}) {
    for (const int out : {1, 8, 20, 24, 41, 70})
      check_convolution(set, type, draw(0, 90), 3, 1, 71 - out, out);
    check_convolution(set, type, 4500, 2, 1, 3, 5);
    check_convolution(set, type, 300, 2, 1, 24, 29);
    check_convolution(set, type, 70, 2, 1, 150, 50);
    check_convolution(set, type, 30, 2, 1, 300, 75);
    check_convolution(set, type, 9, 2, 2, 70, 270);
    check_packed(set, type, 40, 21, 4), check_packed(set, type, 300, 75, 8);
    check_convolution(set, type, 50, 4, 3, 5, 9);
    check_convolution(set, type, 50, 4, 69, 1, 1);
    for (const int channels : {1, 13, 69})
      check_rows(set, type, channels), check_norm(set, type, channels),
          check_segments(set, type, channels);
  }
  check_adam(set);
  check_random(set);
  check_transformer(set);
  std::printf("%s kernels hold\n", set.name);
}
