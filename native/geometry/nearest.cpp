#include "geometry/nearest.h"

#include <atomic>
#include <cmath>
#include <limits>
#include <string>
#include <utility>

#include "geometry/kdtree.h"

namespace lattice {
namespace {

template <class T, size_t N>
class Search {
 public:
  Search(const Tree<T, N>& tree, int64_t most, double reach)
      : tree(tree), most(most), reach(reach) {}

  const std::vector<Neighbour>& operator()(const Coord<T, N>& at) {
    best.clear();
    start(at, [&](Neighbour found) { keep(found); });
    if (most > kSorted) shorten(), std::sort(best.begin(), best.end());
    return best;
  }

  // How many neighbours the search would give, without storing them.
  int64_t count(const Coord<T, N>& at) {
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
  void start(const Coord<T, N>& at, F take) {
    query = at, worst = {reach, std::numeric_limits<int32_t>::max()};
    const auto* batch = tree.batch_of(at[0]);
    if (!batch) return;
    Outside outside{};
    for (size_t a = 1; a < N; ++a) {
      const double side = gap(at[a], std::clamp(at[a], batch->box.low[a], batch->box.high[a]));
      outside[a] = side * side;
    }
    visit(batch->begin, batch->end, outside, take);
  }

  template <class F>
  void visit(int64_t begin, int64_t end, Outside outside, F take) {
    while (end - begin > Tree<T, N>::kLeaf) {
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
      const int axis = split.axis;
      const double past[2] = {gap(query[axis], split.below), gap(split.above, query[axis])};
      const bool upper = past[1] < past[0];
      const double nearer = std::max(past[upper], 0.0), before = outside[axis];
      outside[axis] = std::max(before, nearer * nearer);
      if (nearer == 0 || total(outside) <= worst.distance)
        visit(upper ? middle : begin, upper ? end : middle, outside, take);
      (upper ? end : begin) = middle;
      outside[axis] = std::max(before, past[!upper] * past[!upper]);
      if (total(outside) > worst.distance) return;
    }
    // Sifted without a branch first, since which points pass cannot be predicted.
    Neighbour near[Tree<T, N>::kLeaf];
    int count = 0;
    for (int64_t i = begin; i < end; ++i) {
      near[count] = {distance_to(tree.points[i]), tree.points[i].row};
      count += near[count].distance <= worst.distance;
    }
    for (int i = 0; i < count; ++i)
      if (near[i] < worst) take(near[i]);
  }

  double distance_to(const typename Tree<T, N>::Point& point) const {
    return squared_distance(point.coord(), query);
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

  const Tree<T, N>& tree;
  const int64_t most;
  const double reach;
  Coord<T, N> query{};
  Neighbour worst{};
  std::vector<Neighbour> best;
};

}  // namespace

template <class T, size_t N>
Neighbourhoods nearest(const Coord<T, N>* sources, int64_t source_count, const Coord<T, N>* queries,
                       int64_t query_count, int64_t most, double reach, int64_t edge_limit) {
  constexpr int64_t kBlock = 1024, kUncounted = 1 << 25;
  const Tree<T, N> tree(sources, source_count);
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
      Search<T, N> search(tree, most, reach);
      for (int64_t q = begin, found = 0; q < end && edges <= limit; ++q) {
        found += each(search, q);
        if (q % 16 == 15 || q + 1 == end) edges += std::exchange(found, 0), check_interrupt();
      }
    });
    return edges <= limit;
  };
  const auto store = [&](Search<T, N>& search, int64_t q) {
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
    if (!within(edge_limit,
                [&](Search<T, N>& search, int64_t q) { return search.count(queries[q]); }))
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

template <size_t N>
void nearest_padded(const Coord<double, N>* sources, int64_t source_count,
                    const Coord<double, N>* queries, int64_t query_count, int64_t most,
                    double reach, int32_t* rows, float* distances) {
  const Tree<double, N> tree(sources, source_count);
  // The tree's own order keeps a search's neighbours in the cache for the next.
  const bool own = queries == sources && query_count == source_count;
  parallel_ranges(query_count, std::max<int64_t>(1, 16384 / most), [&](int64_t begin, int64_t end) {
    Search<double, N> search(tree, most, reach);
    for (int64_t i = begin; i < end; ++i) {
      if (i % 256 == 0) check_interrupt();
      const int64_t q = own ? tree.points[i].row : i;
      const auto& found = search(queries[q]);
      for (int64_t j = 0; j < most; ++j) {
        const bool exists = j < int64_t(found.size());
        rows[q * most + j] = exists ? found[j].row : -1;
        distances[q * most + j] = exists ? std::sqrt(found[j].distance) : INFINITY;
      }
    }
  });
}

#define LATTICE_SEARCHES(N)                                                                        \
  template Neighbourhoods nearest(const Coord<int64_t, N>*, int64_t, const Coord<int64_t, N>*,     \
                                  int64_t, int64_t, double, int64_t);                              \
  template Neighbourhoods nearest(const Coord<double, N>*, int64_t, const Coord<double, N>*,       \
                                  int64_t, int64_t, double, int64_t);                              \
  template void nearest_padded(const Coord<double, N>*, int64_t, const Coord<double, N>*, int64_t, \
                               int64_t, double, int32_t*, float*);
LATTICE_SEARCHES(4)
LATTICE_SEARCHES(5)

}  // namespace lattice
