#include "geometry/nearest.h"

#include <atomic>
#include <cmath>
#include <limits>
#include <string>
#include <tuple>
#include <utility>

#include "runtime/pool.h"

namespace lattice {
namespace {

constexpr int64_t kLeaf = 16;

// a - b, subtracted as integers so that far-away int64 coordinates stay exact.
double gap(int64_t a, int64_t b) {
  int64_t difference;
  if (__builtin_sub_overflow(a, b, &difference)) [[unlikely]]
    return double(a) - double(b);
  return double(difference);
}

template <size_t N>
struct Point {
  Coord<int64_t, N> at;
  int32_t row;
};

// The tree is implicit: a range splits at its middle, as splits[middle] says.
template <size_t N>
class Tree {
 public:
  struct Split {
    int64_t plane;
    int32_t axis;        // 0 if all of the range's points are equal
    int32_t lowest_row;  // from the middle on
  };
  struct Batch {
    int64_t index, begin, end;
    Coord<int64_t, N> low, high;
  };

  Tree(const Coord<int64_t, N>* sources, int64_t count) : points(count), splits(count / kHalf + 1) {
    for (int64_t i = 0; i < count; ++i) points[i] = {sources[i], int32_t(i)};
    int64_t comparisons = 0;
    const auto by_batch = [&](const Point<N>& a, const Point<N>& b) {
      if (++comparisons % kInterruptStep == 0) check_interrupt();
      return a.at[0] < b.at[0];
    };
    if (!std::is_sorted(points.begin(), points.end(), by_batch))
      std::sort(points.begin(), points.end(), by_batch);
    for (int64_t i = 0; i < count; ++i) {
      if (i == 0 || points[i].at[0] != batches.back().index)
        batches.push_back({points[i].at[0], i, i, {}, {}});
      ++batches.back().end;
    }
    parallel_tasks(batches.size(), [&](int64_t b) {
      Batch& batch = batches[b];
      std::tie(batch.low, batch.high) = bounds(batch.begin, batch.end);
      build(batch.begin, batch.end);
    });
  }

  const Batch* batch_of(int64_t index) const {
    const auto found = std::partition_point(batches.begin(), batches.end(),
                                            [=](const Batch& b) { return b.index < index; });
    return found != batches.end() && found->index == index ? &*found : nullptr;
  }

  const Split& split_at(int64_t middle) const { return splits[middle / kHalf]; }

  std::vector<Point<N>> points;

 private:
  static constexpr int64_t kHalf = kLeaf / 2;  // no two middles are nearer than this

  std::pair<Coord<int64_t, N>, Coord<int64_t, N>> bounds(int64_t begin, int64_t end) const {
    Coord<int64_t, N> low = points[begin].at, high = low;
    for (int64_t i = begin; i < end; ++i)
      for (size_t a = 1; a < N; ++a)
        low[a] = std::min(low[a], points[i].at[a]), high[a] = std::max(high[a], points[i].at[a]);
    return {low, high};
  }

  // Returns the range's lowest row.
  int32_t build(int64_t begin, int64_t end) {
    const auto by_row = [](const Point<N>& a, const Point<N>& b) { return a.row < b.row; };
    const auto first = points.begin() + begin, last = points.begin() + end;
    if (end - begin <= kLeaf) return std::min_element(first, last, by_row)->row;
    const auto [low, high] = bounds(begin, end);
    int axis = 1;
    for (size_t a = 2; a < N; ++a)
      if (gap(high[a], low[a]) > gap(high[axis], low[axis])) axis = a;
    const int64_t middle = (begin + end) / 2;
    // Of equal points the lower rows come first, so a search for them can skip the second half.
    if (high[axis] == low[axis])
      std::nth_element(first, points.begin() + middle, last, by_row);
    else
      std::nth_element(
          first, points.begin() + middle, last,
          [=](const Point<N>& a, const Point<N>& b) { return a.at[axis] < b.at[axis]; });
    const int64_t plane = points[middle].at[axis];
    int32_t lowest[2];
    const auto half = [&](int64_t side) {
      lowest[side] = side ? build(middle, end) : build(begin, middle);
    };
    if (end - begin > 8192)
      parallel_tasks(2, half);
    else
      half(0), half(1);
    splits[middle / kHalf] = {plane, high[axis] == low[axis] ? 0 : axis, lowest[1]};
    return std::min(lowest[0], lowest[1]);
  }

  std::vector<Split> splits;
  std::vector<Batch> batches;
};

template <size_t N>
class Search {
 public:
  Search(const Tree<N>& tree, int64_t most, double reach) : tree(tree), most(most), reach(reach) {}

  const std::vector<Neighbour>& operator()(const Coord<int64_t, N>& at) {
    best.clear();
    start(at, [&](Neighbour found) { keep(found); });
    if (most > kSorted) shorten(), std::sort(best.begin(), best.end());
    return best;
  }

  // How many neighbours the search would give, without storing them.
  int64_t count(const Coord<int64_t, N>& at) {
    const auto* batch = tree.batch_of(at[0]);
    if (batch && std::isinf(reach)) return std::min(most, batch->end - batch->begin);
    int64_t found = 0;
    start(at, [&](Neighbour) {
      if (++found == most) worst.distance = -1;
    });
    return found;
  }

 private:
  static constexpr int64_t kSorted = 64;  // up to here, keeping the list sorted is quickest

  // For each axis, the squared distance from the query to a range's cell.
  using Outside = std::array<double, N>;

  static double total(const Outside& outside) {
    double sum = outside[1];
    for (size_t a = 2; a < N; ++a) sum += outside[a];
    return sum;
  }

  template <class F>
  void start(const Coord<int64_t, N>& at, F take) {
    query = at, worst = {reach, std::numeric_limits<int32_t>::max()};
    const auto* batch = tree.batch_of(at[0]);
    if (!batch) return;
    Outside outside{};
    for (size_t a = 1; a < N; ++a) {
      const double side = gap(at[a], std::clamp(at[a], batch->low[a], batch->high[a]));
      outside[a] = side * side;
    }
    visit(batch->begin, batch->end, outside, take);
  }

  template <class F>
  void visit(int64_t begin, int64_t end, Outside outside, F take) {
    while (end - begin > kLeaf) {
      const int64_t middle = (begin + end) / 2;
      const auto& split = tree.split_at(middle);
      if (split.axis == 0) {  // all of the range is one point
        const double distance = distance_to(tree.points[middle]);
        if (distance > worst.distance) return;
        visit(begin, middle, outside, take);
        if (!(Neighbour{distance, split.lowest_row} < worst)) return;
        begin = middle;
        continue;
      }
      const double side = gap(query[split.axis], split.plane);
      side < 0 ? visit(begin, middle, outside, take) : visit(middle, end, outside, take);
      (side < 0 ? begin : end) = middle;
      outside[split.axis] = side * side;
      if (total(outside) > worst.distance) return;
    }
    for (int64_t i = begin; i < end; ++i)
      if (const Neighbour found{distance_to(tree.points[i]), tree.points[i].row}; found < worst)
        take(found);
  }

  double distance_to(const Point<N>& point) const {
    Outside terms;
    for (size_t a = 1; a < N; ++a) terms[a] = gap(point.at[a], query[a]), terms[a] *= terms[a];
    return total(terms);
  }

  void keep(Neighbour found) {
    if (most > kSorted) {
      best.push_back(found);
      if (int64_t(best.size()) >= 2 * most) shorten();
      return;
    }
    if (int64_t(best.size()) < most) best.emplace_back();
    int64_t at = best.size() - 1;
    for (; at > 0 && found < best[at - 1]; --at) best[at] = best[at - 1];
    best[at] = found;
    if (int64_t(best.size()) == most) worst = best.back();
  }

  void shorten() {
    if (int64_t(best.size()) <= most) return;
    std::nth_element(best.begin(), best.begin() + most - 1, best.end());
    best.resize(most);
    worst = best.back();
  }

  const Tree<N>& tree;
  const int64_t most;
  const double reach;
  Coord<int64_t, N> query{};
  Neighbour worst{};
  std::vector<Neighbour> best;
};

}  // namespace

template <size_t N>
Neighbourhoods nearest(const Coord<int64_t, N>* sources, int64_t source_count,
                       const Coord<int64_t, N>* queries, int64_t query_count, int64_t most,
                       double reach, int64_t edge_limit) {
  constexpr int64_t kBlock = 1024, kUncounted = 1 << 25;
  const Tree<N> tree(sources, source_count);
  Neighbourhoods all{std::vector<int32_t>(query_count + 1), {}, {}};
  struct alignas(128) Block {  // a cache line to itself
    Neighbourhoods found;
  };
  std::vector<Block> blocks((query_count + kBlock - 1) / kBlock);
  std::atomic<int64_t> edges;
  // Runs `each(search, query)`, which gives its edges, and stops once there are more than `limit`.
  const auto within = [&](int64_t limit, auto each) {
    edges = 0;
    parallel_ranges(query_count, kBlock, [&](int64_t begin, int64_t end) {
      Search<N> search(tree, most, reach);
      for (int64_t q = begin, found = 0; q < end && edges <= limit; ++q) {
        found += each(search, q);
        if (q % 16 == 15 || q + 1 == end) edges += std::exchange(found, 0), check_interrupt();
      }
    });
    return edges <= limit;
  };
  const auto store = [&](Search<N>& search, int64_t q) {
    Neighbourhoods& block = blocks[q / kBlock].found;
    if (q % kBlock == 0) block = {};
    const auto& found = search(queries[q]);
    for (const Neighbour& n : found)
      block.rows.push_back(n.row), block.distances.push_back(n.distance);
    return all.offsets[q + 1] = found.size();
  };
  // Counting first would double the cost of an ordinary search, so only a large one is counted.
  const bool surely_fits = query_count * std::min(most, source_count) <= edge_limit;
  if (!within(surely_fits ? edge_limit : std::min(edge_limit, kUncounted), store)) {
    if (!within(edge_limit, [&](Search<N>& search, int64_t q) { return search.count(queries[q]); }))
      throw std::length_error("the search finds more than " + std::to_string(edge_limit) +
                              " edges; lower k or the radius, or set max_neighbors");
    within(edge_limit, store);
  }
  for (int64_t q = 0; q < query_count; ++q) all.offsets[q + 1] += all.offsets[q];
  all.rows.reserve(edges), all.distances.reserve(edges);
  for (auto& [block] : blocks) {
    all.rows.insert(all.rows.end(), block.rows.begin(), block.rows.end());
    all.distances.insert(all.distances.end(), block.distances.begin(), block.distances.end());
    block = {};
  }
  return all;
}

template Neighbourhoods nearest(const Coord<int64_t, 4>*, int64_t, const Coord<int64_t, 4>*,
                                int64_t, int64_t, double, int64_t);
template Neighbourhoods nearest(const Coord<int64_t, 5>*, int64_t, const Coord<int64_t, 5>*,
                                int64_t, int64_t, double, int64_t);

}  // namespace lattice
