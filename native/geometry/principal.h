// The directions in which some points spread.
#pragma once

#include <array>
#include <cmath>

namespace lattice {

template <size_t D>
using Square = std::array<std::array<double, D>, D>;

// Makes a symmetric matrix diagonal by Jacobi's rotations, and returns its eigenvectors as rows.
template <size_t D>
Square<D> diagonalize(Square<D>& m) {
  Square<D> vectors{};
  double trace = 0;
  for (size_t a = 0; a < D; ++a) vectors[a][a] = 1, trace += m[a][a];
  const auto rotate = [&](size_t p, size_t q) {
    if (std::abs(m[p][q]) <= 1e-15 * trace || m[p][q] == 0) return;
    const double ratio = (m[q][q] - m[p][p]) / (2 * m[p][q]);
    const double t = std::copysign(1.0, ratio) / (std::abs(ratio) + std::sqrt(ratio * ratio + 1));
    const double c = 1 / std::sqrt(t * t + 1), s = t * c;
    m[p][p] -= t * m[p][q];
    m[q][q] += t * m[p][q];
    m[p][q] = m[q][p] = 0;
    for (size_t r = 0; r < D; ++r) {
      const double first = vectors[p][r], second = vectors[q][r];
      vectors[p][r] = c * first - s * second;
      vectors[q][r] = s * first + c * second;
      if (r == p || r == q) continue;
      const double with_p = m[r][p], with_q = m[r][q];
      m[r][p] = m[p][r] = c * with_p - s * with_q;
      m[r][q] = m[q][r] = s * with_p + c * with_q;
    }
  };
  for (int sweep = 0; sweep < 8; ++sweep)
    for (size_t apart = 1; apart <= D / 2; ++apart)
      for (size_t p = 0; p < D; ++p) rotate(p, (p + apart) % D);
  return vectors;
}

// Sums the offsets of points from any one of them, which keeps map coordinates exact.
template <size_t D>
class Spread {
 public:
  void add(const std::array<double, D>& offset) {
    for (size_t a = 0; a < D; ++a) {
      sums[a] += offset[a];
      for (size_t b = 0; b < D; ++b) products[a][b] += offset[a] * offset[b];
    }
    ++count;
  }

  // The covariance, times the number of points.
  Square<D> scatter() const {
    Square<D> about_mean = products;
    for (size_t a = 0; a < D; ++a)
      for (size_t b = 0; b < D; ++b) about_mean[a][b] -= sums[a] * sums[b] / count;
    return about_mean;
  }

  double count = 0;

 private:
  std::array<double, D> sums{};
  Square<D> products{};
};

}  // namespace lattice
