// The row-wise kernels as lazy MLX primitives. Given a `grad`, most give their gradient instead.
#include "bind/checks.h"

namespace lattice {
namespace {

array launch_like(const char* name, const std::vector<Optional>& inputs, Body body,
                  int overwritable = 0) {
  return launch(name, inputs, {inputs[0]->shape()}, {inputs[0]->dtype()}, std::move(body),
                overwritable)[0];
}

array activate(const array& x, const Optional& slopes, const Optional& grad, int code, float first,
               float second) {
  const Type type = matrix_type(x);
  require(code >= 0 && code <= int(Activation::step), "expected the code of an activation");
  expect(slopes, {x.shape(1)}, mx::float32);
  expect(grad, x.shape(), x.dtype());
  return launch_like(
      "Activate", {x, slopes, grad},
      [=](const KernelSet& k, const Views& v) {
        k.activate({.type = type,
                    .kind = Activation(code),
                    .parameters = {first, second},
                    .x = v[0],
                    .slopes = v[1],
                    .grad = v[2],
                    .out = v[3]});
      },
      1);
}

array dropout(const array& x, const DroppingFields& fields, bool whole_rows) {
  const Type type = matrix_type(x);
  Optional seed;
  const Dropping by = dropping_of(fields.value(), seed);
  return launch_like("Dropout", {x, seed}, [=](const KernelSet& k, const Views& v) {
    k.dropout({.type = type,
               .x = v[0],
               .dropping = {.seed = v[1], .threshold = by.threshold, .gain = by.gain},
               .whole_rows = whole_rows,
               .out = v[2]});
  });
}

Arrays row_norm(const array& x, const Optional& scale, const Optional& shift, const Optional& grad,
                float eps, bool centred) {
  const Type type = matrix_type(x);
  const mx::Shape channels{x.shape(1)};
  expect(scale, channels, mx::float32);
  expect(shift, channels, mx::float32);
  expect(grad, x.shape(), x.dtype());
  const auto bound = [=](const Views& v) {
    return RowNorm{.type = type,
                   .x = v[0],
                   .scale = v[1],
                   .shift = v[2],
                   .eps = eps,
                   .centred = centred,
                   .out = v[4]};
  };
  if (!grad)
    return {launch_like("RowNorm", {x, scale, shift, grad},
                        [=](const KernelSet& k, const Views& v) { k.row_norm(bound(v)); })};
  return launch("RowNormGradient", {x, scale, shift, grad}, {x.shape(), channels, channels},
                {x.dtype(), mx::float32, mx::float32}, [=](const KernelSet& k, const Views& v) {
                  k.row_norm_gradient(
                      {.forward = bound(v), .grad = v[3], .by_scale = v[5], .by_shift = v[6]});
                });
}

array softmax(const array& x, const Optional& grad, bool logarithm) {
  const Type type = matrix_type(x);
  expect(grad, x.shape(), x.dtype());
  return launch_like("Softmax", {x, grad}, [=](const KernelSet& k, const Views& v) {
    k.softmax({.type = type, .x = v[0], .grad = v[1], .logarithm = logarithm, .out = v[2]});
  });
}

array cross_entropy(const array& logits, const array& targets, const Optional& class_weights,
                    const Optional& grad, float smoothing, int32_t ignored) {
  const Type type = matrix_type(logits);
  const mx::Shape rows{logits.shape(0)};
  const bool labelled = targets.ndim() == 1, backward = grad.has_value();
  require(logits.shape(1) > 0, "expected at least one class");
  expect(targets, labelled ? rows : logits.shape(), labelled ? mx::int32 : logits.dtype());
  expect(class_weights, {logits.shape(1)}, mx::float32);
  expect(grad, rows, mx::float32);
  const Body body = [=](const KernelSet& k, const Views& v) {
    k.cross_entropy({.type = type,
                     .logits = v[0],
                     .labels = labelled ? v[1] : View(),
                     .chances = labelled ? View() : v[1],
                     .class_weights = v[2],
                     .grad = v[3],
                     .smoothing = smoothing,
                     .ignored = ignored,
                     .losses = backward ? View() : v[4],
                     .by_logits = backward ? v[4] : View()});
  };
  return launch("CrossEntropy", {logits, targets, class_weights, grad},
                {backward ? logits.shape() : rows}, {backward ? logits.dtype() : mx::float32},
                body)[0];
}

Arrays adam_step(const array& values, const array& grad, const array& mean, const array& square,
                 const array& rates, double first_decay, double second_decay, float eps) {
  require(values.ndim() == 1, "expected a vector");
  for (const array& each : {values, grad, mean, square}) expect(each, values.shape(), mx::float32);
  expect(rates, {3}, mx::float32);
  return launch(
      "AdamStep", {values, grad, mean, square, rates}, std::vector(3, values.shape()),
      std::vector(3, mx::float32),
      [=](const KernelSet& k, const Views& v) {
        k.adam_step({.count = v[0].rows,
                     .values = v[0],
                     .grad = v[1],
                     .mean = v[2],
                     .square = v[3],
                     .rates = v[4],
                     .first_decay = float(first_decay),
                     .first_gain = float(1 - first_decay),
                     .second_decay = float(second_decay),
                     .second_gain = float(1 - second_decay),
                     .eps = eps,
                     .out = v[5],
                     .new_mean = v[6],
                     .new_square = v[7]});
      },
      1);
}

}  // namespace

void bind_rowwise(nb::module_& m) {
  m.def("adam_step", adam_step);
  m.def("activate", activate);
  m.def("dropout", dropout);
  m.def("row_norm", row_norm);
  m.def("softmax", softmax);
  m.def("cross_entropy", cross_entropy);
}

}  // namespace lattice
