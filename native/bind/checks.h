// Shapes and types are checked when the graph is built, because they are all that keeps a kernel
// inside its buffers.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bind/primitive.h"

namespace lattice {

inline Type type_of(const array& a) {
  if (a.dtype() == mx::float16) return Type::f16;
  if (a.dtype() == mx::bfloat16) return Type::bf16;
  require(a.dtype() == mx::float32, "expected float32, float16 or bfloat16");
  return Type::f32;
}

inline Type matrix_type(const array& a) {
  require(a.ndim() == 2, "expected a matrix");
  return type_of(a);
}

inline void expect(const Optional& a, const mx::Shape& shape, mx::Dtype dtype) {
  require(!a || (a->shape() == shape && a->dtype() == dtype),
          "an array does not have the shape and type that its companions call for");
}

inline int length(const array& indices) {
  require(indices.ndim() == 1 && indices.dtype() == mx::int32, "expected an int32 vector");
  return indices.shape(0);
}

inline int segment_count(const array& offsets, const array& indices) {
  length(indices);
  require(length(offsets) > 0, "expected at least one offset");
  return length(offsets) - 1;
}

inline Segments segments_of(const View& offsets, const View& indices) {
  return {.offsets = offsets, .indices = indices, .count = offsets.rows - 1, .edges = indices.rows};
}

using DroppingFields = std::optional<std::tuple<array, uint32_t, float>>;  // seed, threshold, gain

// The seed is an input of the launch, and is bound when that runs.
inline Dropping dropping_of(const DroppingFields& fields, Optional& seed) {
  if (!fields) return {};
  expect(seed = std::get<0>(*fields), {2}, mx::uint32);
  return {nullptr, std::get<1>(*fields), std::get<2>(*fields)};
}

}  // namespace lattice
