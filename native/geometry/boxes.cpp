#include "geometry/boxes.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "geometry/kdtree.h"
#include "runtime/pool.h"

namespace lattice {
namespace {

using Corner = std::array<double, 2>;

// In a's own frame, b's outline is cut by each of a's four sides in turn.
double shared_area(const RotatedBox& a, const RotatedBox& b) {
  const double dx = b.x - a.x, dy = b.y - a.y;
  const double reach = (a.length + a.width + b.length + b.width) / 2;
  if (dx * dx + dy * dy > reach * reach) return 0;
  const double c = std::cos(a.yaw), s = std::sin(a.yaw);
  const double turn_c = std::cos(b.yaw - a.yaw), turn_s = std::sin(b.yaw - a.yaw);
  Corner outline[64], cut[64];  // a cut adds one corner, or with rounding at most doubles them
  int count = 4;
  for (int i = 0; i < 4; ++i) {
    const double u = (i == 0 || i == 3 ? 1 : -1) * b.length / 2, v = (i < 2 ? 1 : -1) * b.width / 2;
    outline[i] = {c * dx + s * dy + turn_c * u - turn_s * v,
                  c * dy - s * dx + turn_s * u + turn_c * v};
  }
  for (int side = 0; side < 4; ++side) {
    const auto inside = [&](const Corner& p) {
      return (side % 2 ? a.width : a.length) / 2 - (side < 2 ? 1 : -1) * p[side % 2];
    };
    int kept = 0;
    for (int i = 0; i < count; ++i) {
      const Corner &p = outline[i], &q = outline[(i + 1) % count];
      if (inside(p) >= 0) cut[kept++] = p;
      if ((inside(p) >= 0) == (inside(q) >= 0)) continue;
      const double t = inside(p) / (inside(p) - inside(q));
      cut[kept++] = {p[0] + t * (q[0] - p[0]), p[1] + t * (q[1] - p[1])};
    }
    std::copy_n(cut, count = kept, outline);
  }
  double twice = 0;
  for (int i = 0; i < count; ++i)
    twice +=
        outline[i][0] * outline[(i + 1) % count][1] - outline[i][1] * outline[(i + 1) % count][0];
  return std::abs(twice) / 2;
}

double overlap(const RotatedBox& a, const RotatedBox& b) {
  const double height =
      std::min({a.height, b.height, (a.height + b.height) / 2 - std::abs(a.z - b.z)});
  const double a_volume = a.length * a.width * a.height, b_volume = b.length * b.width * b.height;
  if (height <= 0 || a_volume == 0 || b_volume == 0) return 0;
  const double shared = std::min({shared_area(a, b) * height, a_volume, b_volume});
  return std::min(1.0, shared / (a_volume + b_volume - shared));
}

// The boxes that have been kept so far. A k-d tree holds the centres of all, and each of its ranges
// knows how far its kept boxes reach.
class KeptBoxes {
 public:
  KeptBoxes(const RotatedBox* boxes, const int32_t* groups, int64_t count)
      : boxes(boxes),
        groups(groups),
        tree(centres(boxes, groups, count).data(), count),
        places(count),
        is_kept(count),
        reaches(Centres::range_count(count)) {
    for (int64_t i = 0; i < count; ++i) places[tree.points[i].row] = i;
  }

  void add(int32_t box) {
    const Extent extent = extent_of(boxes[box]);
    const auto* group = tree.batch_of(groups[box]);
    for (int64_t begin = group->begin, end = group->end; end - begin > Centres::kLeaf;) {
      const int64_t middle = (begin + end) / 2;
      reaches[Centres::range_at(middle)].widen(extent);
      (places[box] < middle ? end : begin) = middle;
    }
    is_kept[places[box]] = true;
  }

  bool cover(int32_t box, double threshold) const {
    const auto* group = tree.batch_of(groups[box]);
    return cover(boxes[box], extent_of(boxes[box]), threshold, group->begin, group->end);
  }

 private:
  using Centres = Tree<double, 4>;

  struct Extent {
    std::array<double, 3> low{INFINITY, INFINITY, INFINITY}, high{-INFINITY, -INFINITY, -INFINITY};

    void widen(const Extent& other) {
      for (int a = 0; a < 3; ++a) {
        low[a] = std::min(low[a], other.low[a]);
        high[a] = std::max(high[a], other.high[a]);
      }
    }
    bool meets(const Extent& other) const {
      for (int a = 0; a < 3; ++a)
        if (low[a] > other.high[a] || other.low[a] > high[a]) return false;
      return true;
    }
  };

  static Extent extent_of(const RotatedBox& box) {
    constexpr double kHalf = 0.5 + 1e-9;  // so that no rounding hides a contact
    const double c = std::abs(std::cos(box.yaw)), s = std::abs(std::sin(box.yaw));
    const double x = kHalf * (c * box.length + s * box.width);
    const double y = kHalf * (s * box.length + c * box.width);
    const double z = kHalf * box.height;
    return {{box.x - x, box.y - y, box.z - z}, {box.x + x, box.y + y, box.z + z}};
  }

  static std::vector<Coord<double, 4>> centres(const RotatedBox* boxes, const int32_t* groups,
                                               int64_t count) {
    std::vector<Coord<double, 4>> all(count);
    for (int64_t i = 0; i < count; ++i)
      all[i] = {double(groups[i]), boxes[i].x, boxes[i].y, boxes[i].z};
    return all;
  }

  bool cover(const RotatedBox& box, const Extent& extent, double threshold, int64_t begin,
             int64_t end) const {
    if (end - begin <= Centres::kLeaf) {
      for (int64_t i = begin; i < end; ++i)
        if (is_kept[i] && overlap(boxes[tree.points[i].row], box) > threshold) return true;
      return false;
    }
    const int64_t middle = (begin + end) / 2;
    return reaches[Centres::range_at(middle)].meets(extent) &&
           (cover(box, extent, threshold, begin, middle) ||
            cover(box, extent, threshold, middle, end));
  }

  const RotatedBox* boxes;
  const int32_t* groups;
  const Centres tree;
  std::vector<int32_t> places;  // of each box, in the tree's order
  std::vector<bool> is_kept;    // by place
  std::vector<Extent> reaches;
};

}  // namespace

void box_overlaps(const RotatedBox* a, int64_t a_count, const RotatedBox* b, int64_t b_count,
                  bool paired, float* overlaps) {
  parallel_ranges(paired ? a_count : a_count * b_count, 8192, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      overlaps[i] = paired ? overlap(a[i], b[i]) : overlap(a[i / b_count], b[i % b_count]);
  });
}

std::vector<int32_t> unsuppressed(const RotatedBox* boxes, const int32_t* groups, int64_t count,
                                  double threshold, int64_t most_per_group) {
  std::vector<int32_t> kept;
  KeptBoxes better(boxes, groups, count);
  for (int64_t i = 0, first = 0; i < count; ++i) {
    if (i % 64 == 0) check_interrupt();
    if (i > 0 && groups[i] != groups[i - 1]) first = kept.size();
    if (int64_t(kept.size()) - first >= most_per_group) continue;
    if (threshold < 1 && better.cover(i, threshold)) continue;
    kept.push_back(i);
    better.add(i);
  }
  return kept;
}

}  // namespace lattice
