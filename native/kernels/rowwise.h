// Functions of a whole row: layer and RMS norm, softmax and cross-entropy, and their gradients.
#pragma once

#include "kernels/staging.h"

namespace lattice {
namespace {

// A row as mean 0 and variance 1 is (x - mean) * gain.
struct Standardized {
  LATTICE_INLINE Standardized(const RowNorm& a, const float* x) : x(x) {
    const int64_t cols = a.x.cols;
    if (a.centred) mean = row_sum(cols, [&](int64_t c) { return load(x + c); }) / cols;
    const float squares = row_sum(cols, [&](int64_t c) { return at(c) * at(c); });
    gain = 1 / __builtin_sqrtf(squares / cols + a.eps);
  }
  LATTICE_INLINE Vec<> at(int64_t c) const { return (load(x + c) - mean) * gain; }

  const float* x;
  float mean = 0, gain = 1;
};

void row_norm(const RowNorm& a) {
  const int64_t cols = a.x.cols;
  const PaddedVector scales(a.scale, cols, 1), shifts(a.shift, cols, 0);
  const float *scale = scales.data(), *shift = shifts.data();
  stage_each_row(a.type, a.x, nullptr, a.out, [=](const Staged s) {
    const Standardized unit(a, s.x);
    fill_row(s.y, cols, [&](int64_t c) { return unit.at(c) * load(scale + c) + load(shift + c); });
  });
}

void row_norm_gradient(const RowNormGradient& g) {
  const RowNorm& a = g.forward;
  const int64_t cols = a.x.cols, pitch = round_up(cols, 16);
  const int64_t floats = 2 * pitch * ceil_div(a.x.rows, row_grain(cols));
  const PaddedVector scales(a.scale, cols, 1);
  const float* scale = scales.data();
  const Buffer parts(floats * sizeof(float));
  float* const sums = parts.as<float>();
  memset(sums, 0, floats * sizeof(float));
  stage_each_row(a.type, a.x, g.grad, a.out, [=](const Staged s) {
    const Standardized unit(a, s.x);
    const auto by_unit = [&](int64_t c) { return load(s.other + c) * load(scale + c); };
    const float mean = a.centred ? row_sum(cols, by_unit) / cols : 0;
    const float along = row_sum(cols, [&](int64_t c) { return by_unit(c) * unit.at(c); }) / cols;
    float *by_scale = sums + 2 * pitch * s.task, *by_shift = by_scale + pitch;
    fill_row(s.y, cols, [&](int64_t c) {
      store(by_scale + c, load(by_scale + c) + load(s.other + c) * unit.at(c));
      store(by_shift + c, load(by_shift + c) + load(s.other + c));
      return (by_unit(c) - mean - unit.at(c) * along) * unit.gain;
    });
  });
  for (int64_t c = 0; c < cols; ++c) {
    double by_scale = 0, by_shift = 0;
    for (const float* part = sums; part < sums + floats; part += 2 * pitch)
      by_scale += part[c], by_shift += part[pitch + c];
    g.by_scale[c] = float(by_scale), g.by_shift[c] = float(by_shift);
  }
}

// Leaves exp(x - max) in s.y.
struct Exponentials {
  LATTICE_INLINE Exponentials(const Staged& s, int64_t cols) : most(row_max(s.x, cols)) {
    sum = row_sum(cols, [&](int64_t c) {
      const Vec<> e = exponential(load(s.x + c) - most);
      store(s.y + c, e);
      return e;
    });
  }
  float most, sum;
};

void softmax(const Softmax& a) {
  const int64_t cols = a.x.cols;
  stage_each_row(a.type, a.x, a.grad, a.out, [=](const Staged s) {
    const Exponentials e(s, cols);
    const auto chance = [&, inverse = 1 / e.sum](int64_t c) { return load(s.y + c) * inverse; };
    const auto grad = [&](int64_t c) { return load(s.other + c); };
    if (!a.grad && !a.logarithm) {
      fill_row(s.y, cols, chance);
    } else if (!a.grad) {
      const float log_sum = __builtin_logf(e.sum);
      fill_row(s.y, cols, [&](int64_t c) { return load(s.x + c) - e.most - log_sum; });
    } else if (a.logarithm) {
      const float total = row_sum(cols, grad);
      fill_row(s.y, cols, [&](int64_t c) { return grad(c) - chance(c) * total; });
    } else {
      const float mean = row_sum(cols, [&](int64_t c) { return grad(c) * chance(c); });
      fill_row(s.y, cols, [&](int64_t c) { return (grad(c) - mean) * chance(c); });
    }
  });
}

void cross_entropy(const CrossEntropy& a) {
  const int64_t cols = a.logits.cols;
  const PaddedVector padded(a.class_weights, cols, 1);
  const float* weights = padded.data();
  const float kept = 1 - a.smoothing, spread = a.smoothing / cols;
  stage_each_row(a.type, a.logits, a.chances, a.by_logits, [=](const Staged s) {
    const int32_t label = a.labels ? a.labels[s.row] : 0;
    if (a.labels && (label == a.ignored || !present(label, cols))) {
      const float result = label == a.ignored ? 0 : __builtin_nanf("");
      if (a.grad) return fill_row(s.y, cols, [&](int64_t) { return splat(result); });
      return void(a.losses[s.row] = result);
    }
    const Exponentials e(s, cols);
    const auto target = [&](int64_t c) {
      const Vec<> one_hot = lane_numbers() == int32_t(label - c) ? splat(1) : Vec<>{};
      return ((a.labels ? one_hot : load(s.other + c)) * kept + spread) * load(weights + c);
    };
    if (a.grad) {
      const float gain = row_sum(cols, target) / e.sum, grad = a.grad[s.row];
      fill_row(s.y, cols, [&](int64_t c) { return (load(s.y + c) * gain - target(c)) * grad; });
    } else if (a.labels && spread == 0) {
      const float loss = e.most - s.x[label] + __builtin_logf(e.sum);
      a.losses[s.row] = weights[label] == 0 ? 0 : weights[label] * loss;
    } else {
      const float log_sum = __builtin_logf(e.sum);
      a.losses[s.row] = row_sum(cols, [&](int64_t c) {
        return target(c) == 0 ? Vec<>{} : target(c) * (e.most - load(s.x + c) + log_sum);
      });
    }
  });
}

}  // namespace
}  // namespace lattice
