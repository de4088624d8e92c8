// Functions of one element, their derivatives, and dropout.
#pragma once

#include "kernels/staging.h"

namespace lattice {
namespace {

// A function's value and slope. Whichever is not used costs nothing.
struct Curve {
  Vec<> value, slope;
};

LATTICE_INLINE Curve logistic(Vec<> x) {
  const Vec<> small = exponential(-magnitude(x)), large = 1 / (1 + small);
  return {x < 0 ? small * large : large, small * large * large};
}

// x * logistic(u), where `rise` is the slope of u.
LATTICE_INLINE Curve gated(Vec<> x, Vec<> u, Vec<> rise) {
  const Curve gate = logistic(u);
  return {x * gate.value, gate.slope == 0 ? gate.value : gate.value + x * rise * gate.slope};
}

// The normal distribution's tail is exp(-x^2 / 2) times a fitted function, good to 1e-7 of itself.
LATTICE_INLINE Curve gelu(Vec<> x) {
  const Vec<> bell = power_of_two(x * x * (-kLog2E / 2)), t = 1 / (1 + 0.3f * magnitude(x));
  const Vec<> tail = bell * t *
                     polynomial(t, 0.11962326f, 0.120845567f, 0.0993468887f, 0.130417252f,
                                -0.0571689292f, 0.21012017f, -0.159379397f, 0.0361951322f);
  const Vec<> below = x < 0 ? tail : 1 - tail;
  return {x * below, below + x * bell * 0.39894228f};
}

// Calls body(curve), where curve(x) is the activation. `first` and `second` are its parameters.
template <class F>
LATTICE_INLINE void with_curve(Activation kind, float first, float second, F body) {
  const Vec<> zero{}, one = splat(1);
  switch (kind) {
    case Activation::sigmoid: return body([](Vec<> x) { return logistic(x); });
    case Activation::silu:  // and GELU's fast form, with a gain other than 1
      return body([=](Vec<> x) { return gated(x, first * x, splat(first)); });
    case Activation::gelu: return body([](Vec<> x) { return gelu(x); });
    case Activation::gelu_tanh:
      return body([](Vec<> x) {
        constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;
        return gated(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x);
      });
    case Activation::leaky_relu:
      return body(
          [=](Vec<> x) { return Curve{x < 0 ? first * x : x, x >= 0 ? one : splat(first)}; });
    case Activation::tanh:
      return body([](Vec<> x) {
        const Vec<> u = -2 * magnitude(x), less = exponential_less_one(u), inverse = 1 / (2 + less);
        return Curve{(x < 0 ? less : -less) * inverse, 4 * exponential(u) * inverse * inverse};
      });
    case Activation::softplus:
      return body([=](Vec<> x) {
        const Vec<> u = first * x;
        const Vec<> soft = larger(zero, u) + log_of_one_plus(exponential(-magnitude(u)));
        return Curve{u > second ? x : soft * (1 / first), u > second ? one : logistic(u).value};
      });
    case Activation::elu:
      return body([=](Vec<> x) {
        const Vec<> low = smaller(zero, x);
        return Curve{second * (x > 0 ? x : first * exponential_less_one(low)),
                     second * (x > 0 ? one : first * exponential(low))};
      });
    case Activation::step:
      return body([=](Vec<> x) { return Curve{x > first ? one : zero, zero}; });
  }
}

void activate(const Activate& a) {
  const int64_t cols = a.x.cols;
  if (a.slopes) {
    const PaddedVector padded(a.slopes, cols, 0);
    return stage_each_row(a.type, a.x, a.grad, a.out, [=, slopes = padded.data()](const Staged s) {
      const float* carried = a.grad ? s.other : s.x;
      fill_row(s.y, cols, [&](int64_t c) {
        return load(s.x + c) >= 0 ? load(carried + c) : load(carried + c) * load(slopes + c);
      });
    });
  }
  with_curve(a.kind, a.parameters[0], a.parameters[1], [&](auto curve) {
    stage_rows(a.type, a.x, a.grad, a.out, [&](const Staged s) __attribute__((flatten)) {
      if (a.grad)
        fill_row(s.y, s.rows * cols,
                 [=](int64_t c) { return load(s.other + c) * curve(load(s.x + c)).slope; });
      else
        fill_row(s.y, s.rows * cols, [=](int64_t c) { return curve(load(s.x + c)).value; });
    });
  });
}

// A row is a random stream, and a column is a draw from it.
void dropout(const Dropout& a) {
  const Dropping by = a.dropping;
  const BitVec<> lanes = (BitVec<>)lane_numbers();
  stage_each_row(a.type, a.x, nullptr, a.out, [=](const Staged s) {
    const Draws draws = Draws::of(BitVec<>{} + uint32_t(s.row), by.seed);
    fill_row(s.y, a.x.cols, [&](int64_t c) {
      const Vec<> factor = draws.factor(a.whole_rows ? BitVec<>{} : lanes + uint32_t(c), by);
      return factor == 0 ? factor : load(s.x + c) * factor;
    });
  });
}

}  // namespace
}  // namespace lattice
