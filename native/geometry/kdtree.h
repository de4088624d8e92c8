// A k-d tree for each batch, over int64 coordinates or float64 points.
#pragma once

#include <functional>

#include "geometry/index.h"
#include "runtime/memory.h"

namespace lattice {

// a - b. Integers are subtracted as such, so that far-away coordinates stay exact.
inline double gap(int64_t a, int64_t b) {
  int64_t difference;
  if (__builtin_sub_overflow(a, b, &difference)) [[unlikely]]
    return double(a) - double(b);
  return double(difference);
}

inline double gap(double a, double b) { return a - b; }

template <class T, size_t N>
double squared_distance(const Coord<T, N>& a, const Coord<T, N>& b) {
  double sum = gap(a[1], b[1]) * gap(a[1], b[1]);
  for (size_t axis = 2; axis < N; ++axis) sum += gap(a[axis], b[axis]) * gap(a[axis], b[axis]);
  return sum;
}

// For random access, which in a large array would miss the address cache at every step.
template <class V>
std::vector<V> large_vector(int64_t count, V value = {}) {
  std::vector<V> values;
  values.reserve(count);
  advise_huge_pages(values.data(), count * sizeof(V));
  values.resize(count, value);
  return values;
}

// The tree is implicit: a range of more than kLeaf points splits at its middle.
template <class T, size_t N>
class Tree {
 public:
  static constexpr int64_t kLeaf = 16;

  struct Point {
    std::array<T, N - 1> at;
    int32_t row;

    Coord<T, N> coord() const {
      Coord<T, N> c{};
      for (size_t a = 1; a < N; ++a) c[a] = at[a - 1];
      return c;
    }
  };
  struct Split {
    T below, above;      // the highest value before the middle, and the lowest from it on
    int32_t axis;        // 0 if all of the range's points are equal, and then they are split by row
    int32_t lowest_row;  // from the middle on, in that case
  };
  struct Box {
    Coord<T, N> low, high;
  };
  struct Batch {
    T index;
    int64_t begin, end;
    Box box;
  };

  Tree(const Coord<T, N>* sources, int64_t count)
      : points(large_vector<Point>(count)), splits(large_vector<Split>(range_count(count))) {
    std::vector<int32_t> order(count);
    for (int64_t i = 0; i < count; ++i) order[i] = i;
    int64_t comparisons = 0;
    const auto by_batch = [&](int32_t a, int32_t b) {
      if (++comparisons % kInterruptStep == 0) check_interrupt();
      return sources[a][0] < sources[b][0];
    };
    if (!std::is_sorted(order.begin(), order.end(), by_batch))
      std::stable_sort(order.begin(), order.end(), by_batch);
    for (int64_t i = 0; i < count; ++i) {
      const Coord<T, N>& source = sources[points[i].row = order[i]];
      std::copy(source.begin() + 1, source.end(), points[i].at.begin());
      if (i == 0 || source[0] != batches.back().index) batches.push_back({source[0], i, i, {}});
      ++batches.back().end;
    }
    parallel_tasks(batches.size(),
                   [&](int64_t b) { batches[b].box = bounds(batches[b].begin, batches[b].end); });
    // Large ranges are split a level at a time, so that every thread has one.
    std::vector<std::array<int64_t, 2>> ranges, halves;
    for (const Batch& batch : batches) ranges.push_back({batch.begin, batch.end});
    for (; !ranges.empty(); ranges.swap(halves)) {
      parallel_tasks(ranges.size(), [&](int64_t i) { build(ranges[i][0], ranges[i][1]); });
      halves.clear();
      for (const auto [begin, end] : ranges)
        if (const int64_t middle = (begin + end) / 2; end - begin > kTask)
          halves.push_back({begin, middle}), halves.push_back({middle, end});
    }
  }

  const Batch* batch_of(T index) const {
    const auto found = std::partition_point(batches.begin(), batches.end(),
                                            [=](const Batch& b) { return b.index < index; });
    return found != batches.end() && found->index == index ? &*found : nullptr;
  }

  // Numbers the ranges that are split, by their middles.
  static int64_t range_at(int64_t middle) { return middle / kHalf; }
  static int64_t range_count(int64_t points) { return points / kHalf + 1; }

  const Split& split_at(int64_t middle) const { return splits[range_at(middle)]; }

  Box bounds(int64_t begin, int64_t end) const {
    Box box{points[begin].coord(), points[begin].coord()};
    for (int64_t i = begin; i < end; ++i)
      for (size_t a = 1; a < N; ++a) {
        box.low[a] = std::min(box.low[a], points[i].at[a - 1]);
        box.high[a] = std::max(box.high[a], points[i].at[a - 1]);
      }
    return box;
  }

  std::vector<Point> points;
  std::vector<Batch> batches;

 private:
  static constexpr int64_t kHalf = kLeaf / 2;  // no two middles are nearer than this
  static constexpr int64_t kTask = 8192;

  // std::nth_element, with partitions that do not branch on the data while they make progress.
  template <class Key>
  void select(Point* first, Point* middle, Point* last, Key key) {
    for (int rounds = 0; last - first > 8 && rounds < 48; ++rounds) {
      const int64_t count = last - first;
      const auto a = key(first[count / 4]), b = key(first[count / 2]), c = key(last[-count / 4]);
      const auto pivot = std::max(std::min(a, b), std::min(std::max(a, b), c));
      const auto part = [&](auto before) {
        Point* next = first;
        for (Point* p = first; p < last; ++p) {
          const Point moved = *p;
          *p = *next, *next = moved, next += before(key(moved));
        }
        return next;
      };
      Point* cut = part([=](auto value) { return value < pivot; });
      if (cut == first && (cut = part([=](auto value) { return value <= pivot; })) > middle) return;
      (cut > middle ? last : first) = cut;
    }
    std::nth_element(first, middle, last,
                     [=](const Point& a, const Point& b) { return key(a) < key(b); });
  }

  // Where a split cuts through many equal values, keeps the copies of one point on one side.
  void gather_copies(int64_t begin, int64_t end, int axis) {
    if (end - begin < 4 * kLeaf) return;
    Point *const first = points.data() + begin, *const last = points.data() + end;
    Point* const middle = points.data() + (begin + end) / 2;
    const T value = middle->at[axis - 1];
    const auto is_tied = [=](const Point& p) { return p.at[axis - 1] == value; };
    const int64_t step = (end - begin) / 16;
    int copies = 0;
    for (Point* p = first; p < last; p += step) copies += is_tied(*p);
    if (copies < 2) return;
    Point* const tied = std::partition(first, middle, std::not_fn(is_tied));
    std::nth_element(tied, middle, std::partition(middle, last, is_tied),
                     [](const Point& a, const Point& b) { return a.at < b.at; });
  }

  // Splits a range; one that is small enough for a task, all the way down.
  void build(int64_t begin, int64_t end) {
    if (end - begin <= kLeaf) return;
    const auto [low, high] = bounds(begin, end);
    int axis = 1;
    for (size_t a = 2; a < N; ++a)
      if (gap(high[a], low[a]) > gap(high[axis], low[axis])) axis = a;
    const int64_t middle = (begin + end) / 2;
    Point* const all = points.data();
    const bool equal = high[axis] == low[axis];
    if (equal)
      select(all + begin, all + middle, all + end, [](const Point& p) { return p.row; });
    else
      select(all + begin, all + middle, all + end, [=](const Point& p) { return p.at[axis - 1]; });
    T below = low[axis];
    for (int64_t i = begin; i < middle; ++i) below = std::max(below, all[i].at[axis - 1]);
    if (!equal && below == all[middle].at[axis - 1]) gather_copies(begin, end, axis);
    splits[range_at(middle)] = {below, all[middle].at[axis - 1], equal ? 0 : axis, all[middle].row};
    if (end - begin <= kTask) build(begin, middle), build(middle, end);
  }

  std::vector<Split> splits;
};

}  // namespace lattice
