// A turned box around each range of a k-d tree. From far away, the cells of a slanted or curved
// surface are all about equally near, but its hulls are not.
#pragma once

#include <mutex>

#include "geometry/kdtree.h"
#include "geometry/principal.h"

namespace lattice {

template <class T, size_t N>
class Hulls {
 public:
  explicit Hulls(const Tree<T, N>& tree) : tree(tree) {}

  // Few searches need them, so the first that does makes them.
  void prepare() {
    const std::lock_guard lock(making);
    if (is_made) return;
    hulls.resize(Tree<T, N>::range_count(tree.points.size()));
    for (const auto& batch : tree.batches) make(batch.begin, batch.end);
    is_made = true;
  }

  // No point of a range is nearer than this squared distance. A leaf has no hull, and gives 0.
  double least_distance(const Coord<T, N>& query, int64_t begin, int64_t end) const {
    if (end - begin <= Tree<T, N>::kLeaf) return 0;
    const Hull& hull = hulls[Tree<T, N>::range_at((begin + end) / 2)];
    const Offset offset = offset_of(query, hull.origin);
    double size = 0, sum = 0;
    for (size_t a = 0; a < D; ++a) size += std::abs(offset[a]) + hull.high[a] - hull.low[a];
    for (size_t a = 0; a < D; ++a) {
      const double along = dot(hull.axes[a], offset);
      const double outside = std::max(hull.low[a] - along, along - hull.high[a]) - kRounding * size;
      sum += outside > 0 ? outside * outside : 0;
    }
    return sum;
  }

 private:
  static constexpr size_t D = N - 1;
  static constexpr double kRounding = 1e-13;
  using Offset = std::array<double, D>;

  struct Hull {
    Coord<T, N> origin;
    Square<D> axes;
    Offset low, high;
  };

  static Offset offset_of(const Coord<T, N>& point, const Coord<T, N>& origin) {
    Offset offset;
    for (size_t a = 0; a < D; ++a) offset[a] = gap(point[a + 1], origin[a + 1]);
    return offset;
  }

  static double dot(const Offset& a, const Offset& b) {
    double sum = 0;
    for (size_t i = 0; i < D; ++i) sum += a[i] * b[i];
    return sum;
  }

  void make(int64_t begin, int64_t end) {
    if (end - begin <= Tree<T, N>::kLeaf) return;
    if (end - begin > 4096) check_interrupt();
    const int64_t middle = (begin + end) / 2;
    Hull hull{tree.points[middle].coord(), {}, {}, {}};
    Spread<D> spread;
    for (int64_t i = begin; i < end; ++i)
      spread.add(offset_of(tree.points[i].coord(), hull.origin));
    Square<D> scatter = spread.scatter();
    hull.axes = diagonalize(scatter);
    for (int64_t i = begin; i < end; ++i) {
      const Offset offset = offset_of(tree.points[i].coord(), hull.origin);
      for (size_t a = 0; a < D; ++a) {
        hull.low[a] = std::min(hull.low[a], dot(hull.axes[a], offset));
        hull.high[a] = std::max(hull.high[a], dot(hull.axes[a], offset));
      }
    }
    hulls[Tree<T, N>::range_at(middle)] = hull;
    make(begin, middle);
    make(middle, end);
  }

  const Tree<T, N>& tree;
  std::vector<Hull> hulls;
  std::mutex making;
  bool is_made = false;
};

}  // namespace lattice
