// The few nearest neighbours of a tree's own points, for four points at once.
//
// A pass in float32, which never branches on a point, finds how far each one's neighbours reach.
// Hardly more than those lie within that reach, and they are ranked exactly.
#pragma once

#include <cmath>

#include "geometry/kdtree.h"
#include "geometry/nearest.h"

namespace lattice {

constexpr int kScanned = 32;  // a range of so many points costs less to scan than to split

// The tight box of each range of a tree with one batch. Range n has the halves 2n and 2n + 1.
class RangeBoxes {
 public:
  using Box = std::array<std::array<double, 3>, 2>;

  explicit RangeBoxes(const Tree<double, 4>& tree)
      : tree_(tree), boxes_(4 * std::bit_ceil(tree.points.size() / kScanned + 1)) {
    fill(1, 0, tree.points.size());
  }

  const Box& operator[](int64_t range) const { return boxes_[range]; }

 private:
  void fill(int64_t range, int64_t begin, int64_t end) {
    Box& box = boxes_[range];
    if (end - begin <= kScanned) {
      const auto [low, high] = tree_.bounds(begin, end);
      box = {{{low[1], low[2], low[3]}, {high[1], high[2], high[3]}}};
      return;
    }
    fill(2 * range, begin, (begin + end) / 2);
    fill(2 * range + 1, (begin + end) / 2, end);
    for (int axis = 0; axis < 3; ++axis) {
      box[0][axis] = std::min(boxes_[2 * range][0][axis], boxes_[2 * range + 1][0][axis]);
      box[1][axis] = std::max(boxes_[2 * range][1][axis], boxes_[2 * range + 1][1][axis]);
    }
  }

  const Tree<double, 4>& tree_;
  Uncleared<Box> boxes_;
};

template <int kMost>
class PacketSearch {
 public:
  static constexpr int kLanes = 4;

  PacketSearch(const Tree<double, 4>& tree, const RangeBoxes& boxes)
      : points_(tree.points.data()), count_(tree.points.size()), boxes_(boxes) {}

  // For the points from `first` on, in the tree's order. False if too many others are near.
  bool search(int64_t first) {
    first_ = first;
    origin_ = points_[first].at;
    Lanes spread{};
    for (int axis = 0; axis < 3; ++axis) {
      for (int lane = 0; lane < kLanes; ++lane)
        queries_[axis][lane] = points_[std::min(first + lane, count_ - 1)].at[axis] - origin_[axis];
      spread += queries_[axis] * queries_[axis];
    }
    slack_ = spread * 1e-8f + 1e-30f;
    best_.fill(Lanes{} + INFINITY);
    seen_ = leaves_ = 0;
    visit(1, 0, count_);
    return leaves_ < kMostLeaves;
  }

  // In no order.
  const std::vector<Neighbour>& neighbours(int lane) {
    int32_t near[kMostSeen], count = 0;
    const float limit = reach()[lane];
    for (int i = 0; i < seen_; ++i) {
      near[count] = places_[i];
      count += distances_[i][lane] <= limit;
    }
    const Coord<double, 4> query = points_[first_ + lane].coord();
    found_.resize(count);
    for (int i = 0; i < count; ++i)
      found_[i] = {squared_distance(points_[near[i]].coord(), query), points_[near[i]].row};
    if (count > kMost) {
      std::nth_element(found_.begin(), found_.begin() + kMost, found_.end());
      found_.resize(kMost);
    }
    return found_;
  }

 private:
  using Lanes = float __attribute__((vector_size(4 * kLanes)));
  static constexpr int kMostLeaves = 96, kMostSeen = kMostLeaves * kScanned;

  static Lanes lower(Lanes a, Lanes b) { return a < b ? a : b; }
  static Lanes higher(Lanes a, Lanes b) { return a > b ? a : b; }

  // The last of the best, and more than float32 can be off by.
  Lanes reach() const { return best_.back() * 1.0002f + slack_; }

  Lanes distance_to(const RangeBoxes::Box& box) const {
    Lanes sum{};
    for (int axis = 0; axis < 3; ++axis) {
      const float low = box[0][axis] - origin_[axis], high = box[1][axis] - origin_[axis];
      const Lanes side = higher(higher(low - queries_[axis], queries_[axis] - high), Lanes{});
      sum += side * side;
    }
    return sum;
  }

  static bool is_any_within(Lanes distances, Lanes limit) {
    const auto halves = std::bit_cast<std::array<uint64_t, 2>>(distances <= limit);
    return halves[0] | halves[1];
  }

  void visit(int64_t range, int64_t begin, int64_t end) {
    if (end - begin <= kScanned) return scan(begin, end);
    const int64_t edges[] = {begin, (begin + end) / 2, end};
    const Lanes distances[] = {distance_to(boxes_[2 * range]), distance_to(boxes_[2 * range + 1])};
    const int nearer = distances[1][0] < distances[0][0];
    for (const int half : {nearer, 1 - nearer})
      if (leaves_ < kMostLeaves && is_any_within(distances[half], reach()))
        visit(2 * range + half, edges[half], edges[half + 1]);
  }

  void scan(int64_t begin, int64_t end) {
    const Lanes limit = reach();
    int seen = seen_;
    for (int64_t place = begin; place < end; ++place) {
      Lanes distance{};
      for (int axis = 0; axis < 3; ++axis) {
        const Lanes side = queries_[axis] - float(points_[place].at[axis] - origin_[axis]);
        distance += side * side;
      }
      distances_[seen] = distance;
      places_[seen] = place;
      seen += is_any_within(distance, limit);
    }
    std::array<Lanes, kMost> best = best_;
    for (int i = seen_; i < seen; ++i) {
#pragma GCC unroll 16
      for (int rank = kMost - 1; rank > 0; --rank)
        best[rank] = lower(best[rank], higher(best[rank - 1], distances_[i]));
      best[0] = lower(best[0], distances_[i]);
    }
    ++leaves_;
    best_ = best;
    seen_ = seen;
  }

  const Tree<double, 4>::Point* const points_;
  const int64_t count_;
  const RangeBoxes& boxes_;
  int64_t first_ = 0;
  std::array<double, 3> origin_{};
  Lanes queries_[3], slack_;
  std::array<Lanes, kMost> best_;
  int seen_ = 0, leaves_ = 0;
  Lanes distances_[kMostSeen];
  int32_t places_[kMostSeen];
  std::vector<Neighbour> found_;
};

}  // namespace lattice
