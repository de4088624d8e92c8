// The kernels of convolutional networks, each as a lazy MLX primitive. Derivatives are defined in
// Python.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include <chrono>

#include "bind/checks.h"

namespace lattice {
namespace {

array gather_rows(const array& x, const array& rows, float fill) {
  const Type type = matrix_type(x);
  return launch(
      "GatherRows", {x, rows}, {{length(rows), x.shape(1)}}, {x.dtype()},
      [=](const KernelSet& k, const Views& v) {
        k.gather_rows({.type = type, .side = {.x = v[0], .rows = v[1], .fill = fill}, .out = v[2]});
      })[0];
}

array join_rows(const array& lhs, const array& rhs, const Optional& lhs_rows,
                const Optional& rhs_rows, int code, float lhs_fill, float rhs_fill) {
  const Type type = matrix_type(lhs);
  require(code >= 0 && code <= int(JoinOp::cat), "expected the code of a join op");
  const JoinOp op = JoinOp(code);
  require(matrix_type(rhs) == type, "expected both sides in one type");
  require(op == JoinOp::cat || lhs.shape(1) == rhs.shape(1), "expected equal channel counts");
  const int rows = lhs_rows ? length(*lhs_rows) : lhs.shape(0);
  require(rows == (rhs_rows ? length(*rhs_rows) : rhs.shape(0)), "expected equal row counts");
  const int cols = lhs.shape(1) + (op == JoinOp::cat ? rhs.shape(1) : 0);
  return launch(
      "JoinRows", {lhs, lhs_rows, rhs, rhs_rows}, {{rows, cols}}, {lhs.dtype()},
      [=](const KernelSet& k, const Views& v) {
        k.join_rows({.type = type,
                     .op = op,
                     .lhs = {.x = v[0], .rows = v[1], .fill = lhs_fill},
                     .rhs = {.x = v[2], .rows = v[3], .fill = rhs_fill},
                     .out = v[4]});
      },
      lhs_rows || rhs_rows ? 0 : 2)[0];
}

array segment_sum(const array& x, const array& offsets, const array& indices,
                  const Optional& weights, bool mean) {
  const Type type = matrix_type(x);
  expect(weights, indices.shape(), mx::float32);
  return launch("SegmentSum", {x, offsets, indices, weights},
                {{segment_count(offsets, indices), x.shape(1)}}, {x.dtype()},
                [=](const KernelSet& k, const Views& v) {
                  k.segment_sum({.type = type,
                                 .x = v[0],
                                 .segments = segments_of(v[1], v[2]),
                                 .weights = v[3],
                                 .mean = mean,
                                 .out = v[4]});
                })[0];
}

Arrays segment_max(const array& x, const array& offsets, const array& indices) {
  const Type type = matrix_type(x);
  const mx::Shape shape{segment_count(offsets, indices), x.shape(1)};
  return launch("SegmentMax", {x, offsets, indices}, {shape, shape}, {x.dtype(), mx::int32},
                [=](const KernelSet& k, const Views& v) {
                  k.segment_max({.type = type,
                                 .x = v[0],
                                 .segments = segments_of(v[1], v[2]),
                                 .winners = v[4],
                                 .out = v[3]});
                });
}

array segment_route(const array& x, const array& winners, const array& offsets,
                    const array& indices) {
  const Type type = matrix_type(x);
  expect(winners, x.shape(), mx::int32);
  return launch("SegmentRoute", {x, offsets, indices, winners},
                {{segment_count(offsets, indices), x.shape(1)}}, {x.dtype()},
                [=](const KernelSet& k, const Views& v) {
                  k.segment_route({.type = type,
                                   .x = v[0],
                                   .segments = segments_of(v[1], v[2]),
                                   .winners = v[3],
                                   .out = v[4]});
                })[0];
}

array sampled_dot(const array& a, const array& b, const array& offsets, const array& indices) {
  const Type type = matrix_type(b);
  expect(a, {segment_count(offsets, indices), b.shape(1)}, b.dtype());
  return launch(
      "SampledDot", {a, b, offsets, indices}, {indices.shape()}, {mx::float32},
      [=](const KernelSet& k, const Views& v) {
        k.sampled_dot(
            {.type = type, .a = v[0], .b = v[1], .segments = segments_of(v[2], v[3]), .out = v[4]});
      })[0];
}

// The taps and output rows of a table, where none is the identity on x.
std::array<int, 2> table_shape(const Optional& table, const array& x) {
  if (!table) return {1, x.shape(0)};
  require(table->ndim() == 2 && table->dtype() == mx::int32 && table->shape(0) > 0,
          "expected an int32 table with at least one tap");
  return {table->shape(0), table->shape(1)};
}

void expect_groups(int groups, int inputs, int outputs) {
  require(groups > 0 && inputs % groups == 0 && outputs % groups == 0,
          "expected groups to divide both channel counts");
}

// What follows the bias: a norm's mean, variance, scale and shift, the residual, eps and ReLU.
using Tail = std::tuple<Optional, Optional, Optional, Optional, Optional, float, bool>;

// Checks an epilogue against its result, and puts its six arrays after the other inputs.
std::vector<Optional> with_epilogue(std::vector<Optional> inputs, const Optional& bias,
                                    const Tail& tail, const mx::Shape& shape, mx::Dtype dtype) {
  const auto& [mean, var, scale, shift, residual, eps, relu] = tail;
  require(!mean || (var && scale && shift), "expected all four vectors of a norm");
  for (const Optional& vector : {bias, mean, var, scale, shift}) {
    expect(vector, {shape[1]}, mx::float32);
    inputs.push_back(vector);
  }
  expect(residual, shape, dtype);
  inputs.push_back(residual);
  return inputs;
}

Epilogue epilogue_of(const View* v, float eps, bool relu) {
  return {.bias = v[0],
          .mean = v[1],
          .var = v[2],
          .scale = v[3],
          .shift = v[4],
          .residual = v[5],
          .eps = eps,
          .relu = relu};
}

array gather_gemm(const array& x, const array& weight, const Optional& bias, const Optional& table,
                  int groups, const std::optional<Tail>& given) {
  const Type type = matrix_type(x);
  const auto shape = table_shape(table, x);
  const mx::Shape result{shape[1], weight.shape(0)};
  expect_groups(groups, x.shape(1), result[1]);
  expect(weight, {result[1], shape[0], x.shape(1) / groups}, x.dtype());
  const Tail tail = given.value_or(Tail{});
  const float eps = std::get<float>(tail);
  const bool relu = std::get<bool>(tail);
  // Packing reads the weight through its strides, so transposed and mirrored views cost nothing.
  const Body body = [=](const KernelSet& k, const Views& v) {
    const int64_t* s = v[0].strides;
    k.gather_gemm({.type = type,
                   .x = v[1],
                   .table = {.neighbours = v[2], .taps = shape[0]},
                   .groups = groups,
                   .weight = v[0],
                   .weight_strides = {s[0], s[1], s[2]},
                   .epilogue = epilogue_of(&v[3], eps, relu),
                   .out = v.back()});
  };
  return launch("GatherGemm", with_epilogue({weight, x, table}, bias, tail, result, x.dtype()),
                {result}, {x.dtype()}, body)[0];
}

// The words, scales and biases of a PackedWeight, each with a column for an output channel.
array packed_gemm(const array& x, const array& words, const array& scales, const array& biases,
                  int bits, int group_size, const Optional& bias, const Optional& table, int groups,
                  const Tail& tail) {
  const Type type = matrix_type(x);
  const auto shape = table_shape(table, x);
  require(words.ndim() == 2 && scales.ndim() == 2 && shape[0] > 0 && (bits == 4 || bits == 8) &&
              group_size > 0,
          "expected a packed weight of 4 or 8 bits");
  const mx::Shape result{shape[1], words.shape(1)};
  const int word_count = words.shape(0) / shape[0], group_count = scales.shape(0) / shape[0];
  expect_groups(groups, x.shape(1), result[1]);
  expect(words, {shape[0] * word_count, result[1]}, mx::uint32);
  for (const array& each : {scales, biases})
    expect(each, {shape[0] * group_count, result[1]}, mx::float32);
  require(x.shape(1) / groups <=
              std::min(int64_t(word_count) * 32 / bits, int64_t(group_count) * group_size),
          "expected a code for each input channel");
  const float eps = std::get<float>(tail);
  const bool relu = std::get<bool>(tail);
  const Body body = [=](const KernelSet& k, const Views& v) {
    const auto &words = v[0], &scales = v[1], &biases = v[2], &x = v[3], &neighbours = v[4];
    k.gather_gemm({.type = type,
                   .x = x,
                   .table = {.neighbours = neighbours, .taps = shape[0]},
                   .groups = groups,
                   .weight = nullptr,
                   .weight_strides = {},
                   .epilogue = epilogue_of(&v[5], eps, relu),
                   .out = v.back(),
                   .packed = {words, scales, biases, bits, group_size, word_count, group_count}});
  };
  return launch("PackedGemm",
                with_epilogue({words, scales, biases, x, table}, bias, tail, result, x.dtype()),
                {result}, {x.dtype()}, body)[0];
}

array finish(const array& x, const Optional& bias, const Tail& tail) {
  const Type type = matrix_type(x);
  const float eps = std::get<float>(tail);
  const bool relu = std::get<bool>(tail);
  return launch(
      "Finish", with_epilogue({x}, bias, tail, x.shape(), x.dtype()), {x.shape()}, {x.dtype()},
      [=](const KernelSet& k, const Views& v) {
        k.finish(
            {.type = type, .x = v[0], .epilogue = epilogue_of(&v[1], eps, relu), .out = v.back()});
      },
      1)[0];
}

array gather_outer(const array& x, const array& grad, const Optional& table, int groups) {
  const Type type = matrix_type(x);
  const auto shape = table_shape(table, x);
  expect(grad, {shape[1], grad.shape(1)}, x.dtype());
  expect_groups(groups, x.shape(1), grad.shape(1));
  return launch("GatherOuter", {x, grad, table}, {{grad.shape(1), shape[0], x.shape(1) / groups}},
                {mx::float32}, [=](const KernelSet& k, const Views& v) {
                  k.gather_outer({.type = type,
                                  .x = v[0],
                                  .grad = v[1],
                                  .table = {.neighbours = v[2], .taps = shape[0]},
                                  .groups = groups,
                                  .out = v[3]});
                })[0];
}

array affine(const array& x, const array& coefficients, const Optional& residual, bool relu) {
  const Type type = matrix_type(x);
  expect(coefficients, {4, x.shape(1)}, mx::float32);
  expect(residual, x.shape(), x.dtype());
  return launch("Affine", {x, residual, coefficients}, {x.shape()}, {x.dtype()},
                [=](const KernelSet& k, const Views& v) {
                  k.affine({.type = type,
                            .x = v[0],
                            .residual = v[1],
                            .coefficients = v[2],
                            .relu = relu,
                            .out = v[3]});
                })[0];
}

array channel_sums(const array& a, const array& b, const array& centres) {
  const Type type = matrix_type(a);
  expect(b, a.shape(), a.dtype());
  expect(centres, {2, a.shape(1)}, mx::float32);
  return launch(
      "ChannelSums", {a, b, centres}, {centres.shape()}, {mx::float32},
      [=](const KernelSet& k, const Views& v) {
        k.channel_sums({.type = type, .a = v[0], .b = v[1], .centres = v[2], .out = v[3]});
      })[0];
}

Arrays normalize(const array& x, const array& scale, const array& shift, const Optional& residual,
                 const array& running_mean, const array& running_var, float eps, float momentum,
                 bool relu) {
  const Type type = matrix_type(x);
  const mx::Shape channels{x.shape(1)};
  for (const array& vector : {scale, shift, running_mean, running_var})
    expect(vector, channels, mx::float32);
  expect(residual, x.shape(), x.dtype());
  const Body body = [=](const KernelSet& k, const Views& v) {
    k.normalize({.type = type,
                 .x = v[0],
                 .scale = v[1],
                 .shift = v[2],
                 .residual = v[3],
                 .running_mean = v[4],
                 .running_var = v[5],
                 .eps = eps,
                 .momentum = momentum,
                 .relu = relu,
                 .out = v[6],
                 .moments = v[7],
                 .moved_mean = v[8],
                 .moved_var = v[9]});
  };
  return launch("Normalize", {x, scale, shift, residual, running_mean, running_var},
                {x.shape(), {2, x.shape(1)}, channels, channels},
                {x.dtype(), mx::float32, mx::float32, mx::float32}, body);
}

Arrays normalize_gradient(const array& x, const array& scale, const array& moments,
                          const array& grad, float eps) {
  const Type type = matrix_type(x);
  const mx::Shape channels{x.shape(1)};
  expect(scale, channels, mx::float32);
  expect(moments, {2, x.shape(1)}, mx::float32);
  expect(grad, x.shape(), x.dtype());
  const Body body = [=](const KernelSet& k, const Views& v) {
    k.normalize_gradient({.type = type,
                          .x = v[0],
                          .scale = v[1],
                          .moments = v[2],
                          .grad = v[3],
                          .eps = eps,
                          .by_x = v[4],
                          .by_scale = v[5],
                          .by_shift = v[6]});
  };
  return launch("NormalizeGradient", {x, scale, moments, grad}, {x.shape(), channels, channels},
                {x.dtype(), mx::float32, mx::float32}, body);
}

}  // namespace

void bind_kernels(nb::module_& m) {
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    while (const KernelSet* set = supported_kernels(names.size())) names.push_back(set->name);
    return names;
  });
  m.def("multiply_add_rate", [] {
    std::atomic<int64_t> operations = 0;
    const auto start = std::chrono::steady_clock::now();
    parallel_tasks(64 * thread_count(),
                   [&](int64_t) { operations += active_kernels.load()->multiply_add(200'000); });
    return operations /
           std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  });
  m.def("instruction_set", [] { return active_kernels.load()->name; });
  m.def("set_instruction_set", [](uint8_t rank) {
    require(supported_kernels(rank), "this CPU lacks that instruction set");
    active_kernels = supported_kernels(rank);
  });
  m.def("gather_rows", gather_rows);
  m.def("join_rows", join_rows);
  m.def("segment_sum", segment_sum);
  m.def("segment_max", segment_max);
  m.def("segment_route", segment_route);
  m.def("sampled_dot", sampled_dot);
  m.def("gather_gemm", gather_gemm, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
        nb::arg(), nb::arg("tail") = nb::none());
  m.def("packed_gemm", packed_gemm);
  m.def("finish", finish);
  m.def("gather_outer", gather_outer);
  m.def("affine", affine);
  m.def("channel_sums", channel_sums);
  m.def("normalize", normalize);
  m.def("normalize_gradient", normalize_gradient);
}

}  // namespace lattice
