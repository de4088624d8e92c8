// Matrices of small integers in each feature type, and what the kernels' checks share besides.
#pragma once

#include <bit>
#include <cmath>
#include <vector>

#include "check/check.h"

using namespace lattice;

using Rows = std::vector<int32_t>;

class Values {
 public:
  Values(Type type, int rows, int cols) : type(type), rows(rows), cols(cols) {
    for (int i = 0; i < rows * cols; ++i) {
      const float value = draw(-3, 3);
      const uint32_t bits = std::bit_cast<uint32_t>(value);
      if (type == Type::f32) wide.push_back(value);
      if (type == Type::bf16) narrow.push_back(bits >> 16);
      if (type == Type::f16)
        narrow.push_back(
            value == 0 ? 0 : (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10)));
    }
    wide.shrink_to_fit(), narrow.shrink_to_fit();
  }

  operator Matrix() { return {data(), rows, cols}; }
  void* data() { return type == Type::f32 ? static_cast<void*>(wide.data()) : narrow.data(); }
  bool has(int row) const { return row >= 0 && row < rows; }

  float operator()(int row, int col, float fill = 0) const {
    if (!has(row)) return fill;
    if (type == Type::f32) return wide[row * cols + col];
    const uint32_t bits = narrow[row * cols + col];
    if (type == Type::bf16) return std::bit_cast<float>(bits << 16);
    return (bits & 0x7fff) == 0 ? 0
                                : std::ldexp(bits >> 15 ? -1.0f : 1.0f, (bits >> 10 & 31) - 25) *
                                      (1024 + (bits & 1023));
  }

  template <class F>
  void expect(F want, float slack = 0) const {
    const float rounding = type == Type::f32 ? 0x1p-23f : type == Type::f16 ? 0x1p-11f : 0x1p-8f;
    for (int i = 0; i < rows * cols; ++i) {
      const float exact = want(i / cols, i % cols);
      CHECK(std::fabs((*this)(i / cols, i % cols) - exact) <= rounding * std::fabs(exact) + slack);
    }
  }

  const Type type;
  const int rows, cols;
  std::vector<float> wide;
  std::vector<uint16_t> narrow;
};

inline Rows wild_rows(int count, int sources) {
  Rows rows(count);
  for (int32_t& row : rows) row = draw(0, 3) ? draw(-1, sources) : int32_t(generator() | 1u << 30);
  return rows;
}

template <class F>
float sum(int begin, int end, F term) {
  float total = 0;
  for (int i = begin; i < end; ++i) total += term(i);
  return total;
}
