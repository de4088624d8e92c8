#include "geometry/nearest.h"

#include <atomic>
#include <limits>
#include <string>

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

struct Point {
  Coord<int64_t> at;
  int32_t row;
};

// The tree is implicit: a range splits at its middle, along axes[middle] at planes[middle].
class Tree {
 public:
  Tree(const Coord<int64_t>* sources, int64_t count) : points(count), axes(count), planes(count) {
    for (int64_t i = 0; i < count; ++i) points[i] = {sources[i], int32_t(i)};
    const auto by_batch = [](const Point& a, const Point& b) { return a.at[0] < b.at[0]; };
    if (!std::is_sorted(points.begin(), points.end(), by_batch))
      std::sort(points.begin(), points.end(), by_batch);
    for (int64_t i = 0; i < count; ++i)
      if (i == 0 || points[i].at[0] != batches.back())
        batches.push_back(points[i].at[0]), starts.push_back(i);
    starts.push_back(count);
    parallel_tasks(batches.size(), [&](int64_t b) { build(starts[b], starts[b + 1]); });
  }

  std::vector<Point> points;
  std::vector<uint8_t> axes;
  std::vector<int64_t> planes, batches, starts;

 private:
  void build(int64_t begin, int64_t end) {
    if (end - begin <= kLeaf) return;
    Coord<int64_t> low = points[begin].at, high = low;
    for (int64_t i = begin; i < end; ++i)
      for (int a = 1; a < 4; ++a)
        low[a] = std::min(low[a], points[i].at[a]), high[a] = std::max(high[a], points[i].at[a]);
    int axis = 1;
    for (int a = 2; a < 4; ++a)
      if (gap(high[a], low[a]) > gap(high[axis], low[axis])) axis = a;
    const int64_t middle = (begin + end) / 2;
    std::nth_element(points.begin() + begin, points.begin() + middle, points.begin() + end,
                     [=](const Point& a, const Point& b) { return a.at[axis] < b.at[axis]; });
    axes[middle] = axis, planes[middle] = points[middle].at[axis];
    const auto half = [&](int64_t side) { side ? build(middle, end) : build(begin, middle); };
    if (end - begin > 8192) return parallel_tasks(2, half);
    half(0), half(1);
  }
};

class Search {
 public:
  Search(const Tree& tree, int64_t most, double reach) : tree(tree), most(most), reach(reach) {}

  const std::vector<Neighbour>& operator()(const Coord<int64_t>& at) {
    best.clear();
    query = at, worst = {reach, std::numeric_limits<int32_t>::max()};
    const auto batch = std::lower_bound(tree.batches.begin(), tree.batches.end(), at[0]);
    if (batch != tree.batches.end() && *batch == at[0]) {
      const int64_t b = batch - tree.batches.begin();
      visit(tree.starts[b], tree.starts[b + 1], {});
    }
    if (most > kSorted) shorten(), std::sort(best.begin(), best.end());
    return best;
  }

 private:
  static constexpr int64_t kSorted = 64;  // up to here, keeping the list sorted is quickest

  // `outside` holds, per axis, the squared distance from the query to this range's cell.
  void visit(int64_t begin, int64_t end, std::array<double, 4> outside) {
    while (end - begin > kLeaf) {
      const int64_t middle = (begin + end) / 2;
      const int axis = tree.axes[middle];
      const double side = gap(query[axis], tree.planes[middle]);
      side < 0 ? visit(begin, middle, outside) : visit(middle, end, outside);
      (side < 0 ? begin : end) = middle;
      outside[axis] = side * side;
      if (outside[1] + outside[2] + outside[3] > worst.distance) return;
    }
    for (int64_t i = begin; i < end; ++i) {
      const Point& p = tree.points[i];
      const double x = gap(p.at[1], query[1]), y = gap(p.at[2], query[2]),
                   z = gap(p.at[3], query[3]);
      if (const Neighbour found{x * x + y * y + z * z, p.row}; found < worst) keep(found);
    }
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

  const Tree& tree;
  const int64_t most;
  const double reach;
  Coord<int64_t> query{};
  Neighbour worst{};
  std::vector<Neighbour> best;
};

}  // namespace

Neighbourhoods nearest(const Coord<int64_t>* sources, int64_t source_count,
                       const Coord<int64_t>* queries, int64_t query_count, int64_t most,
                       double reach, int64_t edge_limit) {
  constexpr int64_t kBlock = 1024;
  const Tree tree(sources, source_count);
  Neighbourhoods all{std::vector<int32_t>(query_count + 1), {}, {}};
  std::vector<Neighbourhoods> blocks((query_count + kBlock - 1) / kBlock);
  std::atomic<int64_t> edges{0};
  parallel_ranges(query_count, kBlock, [&](int64_t begin, int64_t end) {
    Search search(tree, most, reach);
    Neighbourhoods block;
    for (int64_t q = begin; q < end; ++q) {
      const auto& found = search(queries[q]);
      all.offsets[q + 1] = found.size();
      for (const Neighbour& n : found)
        block.rows.push_back(n.row), block.distances.push_back(n.distance);
      if (edges.load(std::memory_order_relaxed) + int64_t(block.rows.size()) > edge_limit) break;
    }
    if ((edges += block.rows.size()) > edge_limit)
      throw std::length_error("the search finds more than " + std::to_string(edge_limit) +
                              " edges; lower k or the radius, or set max_neighbors");
    blocks[begin / kBlock] = std::move(block);
  });
  for (int64_t q = 0; q < query_count; ++q) all.offsets[q + 1] += all.offsets[q];
  all.rows.reserve(edges), all.distances.reserve(edges);
  for (Neighbourhoods& block : blocks) {
    all.rows.insert(all.rows.end(), block.rows.begin(), block.rows.end());
    all.distances.insert(all.distances.end(), block.distances.begin(), block.distances.end());
    block = {};
  }
  return all;
}

}  // namespace lattice
