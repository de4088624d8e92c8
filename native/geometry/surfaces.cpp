#include "geometry/surfaces.h"

#include <cmath>

#include "geometry/nearest.h"

namespace lattice {
namespace {

struct Covariance {
  double xx = 0, yy = 0, zz = 0, xy = 0, xz = 0, yz = 0;
};

Covariance covariance(const Coord<double, 4>* points, const std::vector<Neighbour>& near,
                      double unit) {
  const Coord<double, 4>& first = points[near[0].row];
  Covariance sums;
  double sum_x = 0, sum_y = 0, sum_z = 0;
  for (const Neighbour& neighbour : near) {
    const Coord<double, 4>& point = points[neighbour.row];
    const double x = point[1] - first[1], y = point[2] - first[2], z = point[3] - first[3];
    sum_x += x, sum_y += y, sum_z += z;
    sums.xx += x * x, sums.yy += y * y, sums.zz += z * z;
    sums.xy += x * y, sums.xz += x * z, sums.yz += y * z;
  }
  const double share = 1.0 / near.size(), scale = share / (unit * unit);
  const auto centred = [&](double products, double a, double b) {
    return (products - a * b * share) * scale;
  };
  return {centred(sums.xx, sum_x, sum_x), centred(sums.yy, sum_y, sum_y),
          centred(sums.zz, sum_z, sum_z), centred(sums.xy, sum_x, sum_y),
          centred(sums.xz, sum_x, sum_z), centred(sums.yz, sum_y, sum_z)};
}

// A symmetric 3 x 3 matrix has its eigenvalues in closed form.
double least_eigenvalue(const Covariance& m) {
  const double mean = (m.xx + m.yy + m.zz) / 3;
  const double a = m.xx - mean, b = m.yy - mean, c = m.zz - mean;
  const double off_diagonal = m.xy * m.xy + m.xz * m.xz + m.yz * m.yz;
  const double spread = std::sqrt((a * a + b * b + c * c + 2 * off_diagonal) / 6) + 1e-30;
  const double determinant =
      a * (b * c - m.yz * m.yz) - m.xy * (m.xy * c - m.yz * m.xz) + m.xz * (m.xy * m.yz - b * m.xz);
  const double cosine = std::clamp(determinant / (2 * spread * spread * spread), -1.0, 1.0);
  // It is mean - spread * t for the largest root of t^3 - 3t + 2 cosine, which lies from 1 to 2.
  // With t = 1 + u, u^2 (3 + u) = 2 - 2 cosine, which Newton's method solves in a few steps.
  const double rest = std::sqrt(2 - 2 * cosine);
  double u = rest / std::sqrt(3 + rest / 2);
  for (int step = 0; step < 2; ++step) {
    const double root = std::sqrt(3 + u);
    u -= 2 * root * (u * root - rest) / (6 + 3 * u);
  }
  return std::max(mean - spread * (1 + u), 0.0);
}

// The adjugate of the matrix less that eigenvalue is a multiple of the normal's outer product.
double upward_normal(const Covariance& m, double least) {
  const double a = m.xx - least, b = m.yy - least, c = m.zz - least;
  const double upward = a * b - m.xy * m.xy;
  const double whole = upward + a * c + b * c - m.xz * m.xz - m.yz * m.yz;
  return std::sqrt(std::clamp(upward / std::max(whole, 1e-30), 0.0, 1.0));
}

}  // namespace

void surface_shapes(const Coord<double, 4>* points, int64_t count, double unit, double floor,
                    std::array<float, 2>* out) {
  for_each_neighbourhood(points, count, [=](int32_t row, const auto& near) {
    const Covariance spread = covariance(points, near, unit);
    const double least = least_eigenvalue(spread);
    out[row] = {std::log(float(least + floor * floor)) / 2, float(upward_normal(spread, least))};
  });
}

}  // namespace lattice
