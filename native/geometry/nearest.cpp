#include "geometry/nearest.h"

#include <atomic>
#include <cmath>
#include <limits>
#include <random>
#include <string>
#include <unordered_map>
#include <utility>

#include "geometry/hulls.h"
#include "geometry/kdtree.h"
#include "geometry/packets.h"

namespace lattice {
namespace {

template <class T, size_t N>
class Search {
 public:
  Search(const Tree<T, N>& tree, Hulls<T, N>& hulls, int64_t most, double reach)
      : tree(tree), hulls(hulls), most(most), reach(reach) {}

  const std::vector<Neighbour>& operator()(const Coord<T, N>& at) {
    if (is_answered && at == query) return best;
    const auto take = [&](Neighbour found) { keep(found); };
    best.clear();
    // A few costly queries are not worth the hulls, so the cheap ones pay for them.
    leaves_left = most > kSorted ? kUnlimited : spare_leaves + kUsualLeaves + most;
    start(at, take);
    spare_leaves = std::clamp<int64_t>(leaves_left, 0, kMostSpare);
    if (leaves_left < 0) search_by_hulls(take);
    if (most > kSorted) shorten(), std::sort(best.begin(), best.end());
    is_answered = true;
    return best;
  }

  // How many neighbours the search would give, without storing them.
  int64_t count(const Coord<T, N>& at) {
    const auto* batch = tree.batch_of(at[0]);
    if (batch && std::isinf(reach)) return std::min(most, batch->end - batch->begin);
    int64_t found = 0;
    leaves_left = kUnlimited;
    is_answered = false;
    start(at, [&](Neighbour) {
      if (++found == most) worst.distance = -1;
    });
    return found;
  }

 private:
  static constexpr int64_t kSorted = 64;  // up to here, keeping the list sorted is quickest
  static constexpr int64_t kUsualLeaves = 12 << (N - 3), kUnlimited = int64_t(1) << 62;

  static constexpr int64_t kMostSpare = 4096;
  static constexpr int64_t kOpenedAtOnce = 512;  // the queue would cost a smaller range more

  struct Range {
    double least;
    int64_t begin, end;

    bool operator<(const Range& other) const { return least > other.least; }
  };

  // Starts again, and always opens the range that may be nearest.
  template <class F>
  void search_by_hulls(F take) {
    if (!std::exchange(has_hulls, true)) hulls.prepare();
    const auto* batch = tree.batch_of(query[0]);
    best.clear();
    leaves_left = kUnlimited;
    worst = {reach, std::numeric_limits<int32_t>::max()};
    waiting.assign(1, {0, batch->begin, batch->end});
    while (!waiting.empty() && waiting[0].least <= worst.distance) {
      std::pop_heap(waiting.begin(), waiting.end());
      const Range nearest = waiting.back();
      waiting.pop_back();
      open(nearest.begin, nearest.end, take);
    }
  }

  template <class F>
  void open(int64_t begin, int64_t end, F take) {
    const int64_t middle = (begin + end) / 2;
    if (end - begin <= Tree<T, N>::kLeaf || tree.split_at(middle).axis == 0)
      return visit(begin, end, Outside{}, take);
    Range halves[2] = {{hulls.least_distance(query, begin, middle), begin, middle},
                       {hulls.least_distance(query, middle, end), middle, end}};
    if (halves[0] < halves[1]) std::swap(halves[0], halves[1]);
    for (const Range& half : halves) {
      if (half.least > worst.distance) return;
      if (half.end - half.begin <= kOpenedAtOnce) {
        open(half.begin, half.end, take);
      } else {
        waiting.push_back(half);
        std::push_heap(waiting.begin(), waiting.end());
      }
    }
  }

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
    if (--leaves_left < 0) worst.distance = -1;  // given up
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
  Hulls<T, N>& hulls;
  const int64_t most;
  const double reach;
  Coord<T, N> query{};
  Neighbour worst{};
  int64_t leaves_left = 0, spare_leaves = kMostSpare;
  bool is_answered = false, has_hulls = false;
  std::vector<Neighbour> best;
  std::vector<Range> waiting;
};

// Whether a sample of the queries puts the edges over the limit by eight standard errors. No query
// counts for more than 32 times its share, so that a few crowded ones cannot mislead.
template <class T, size_t N>
bool is_plainly_over(const Tree<T, N>& tree, Hulls<T, N>& hulls, const Coord<T, N>* queries,
                     int64_t query_count, int64_t most, double reach, int64_t edge_limit) {
  const int64_t samples = std::min<int64_t>(4096, query_count / 8);
  if (samples < 512) return false;
  const int64_t share = edge_limit / query_count + 1;
  Search<T, N> search(tree, hulls, std::min(most, 32 * share), reach);
  std::minstd_rand random;
  double sum = 0, squares = 0;
  for (int64_t taken = 1; taken <= samples; ++taken) {
    const double excess = search.count(queries[random() % query_count]) - share;
    sum += excess;
    squares += excess * excess;
    // The second term allows for lonely queries that the sample has missed.
    const double doubt = 8 * std::sqrt(std::max(squares - sum * sum / taken, 0.0)) + 32.0 * share;
    if (taken >= 256 && sum > doubt) return true;
  }
  return false;
}

// The edges of a search without a radius, which the sizes of the batches decide.
template <class T, size_t N>
int64_t edges_by_batch(const Coord<T, N>* sources, int64_t source_count, const Coord<T, N>* queries,
                       int64_t query_count, int64_t most) {
  std::unordered_map<T, int64_t> sizes;
  for (int64_t i = 0; i < source_count; ++i) ++sizes[sources[i][0]];
  int64_t edges = 0;
  for (int64_t q = 0; q < query_count; ++q) edges += std::min(most, sizes[queries[q][0]]);
  return edges;
}

[[noreturn]] void refuse_edges(int64_t edge_limit) {
  throw std::length_error("the search finds more than " + std::to_string(edge_limit) +
                          " edges; lower k or the radius, or set max_neighbors");
}

}  // namespace

template <class T, size_t N>
Neighbourhoods nearest(const Coord<T, N>* sources, int64_t source_count, const Coord<T, N>* queries,
                       int64_t query_count, int64_t most, double reach, int64_t edge_limit) {
  constexpr int64_t kBlock = 1024, kUncounted = 1 << 25;
  bool surely_fits = query_count * std::min(most, source_count) <= edge_limit;
  if (!surely_fits && std::isinf(reach)) {
    surely_fits = edges_by_batch(sources, source_count, queries, query_count, most) <= edge_limit;
    if (!surely_fits) refuse_edges(edge_limit);
  }
  const Tree<T, N> tree(sources, source_count);
  Hulls<T, N> hulls(tree);
  if (!surely_fits && is_plainly_over(tree, hulls, queries, query_count, most, reach, edge_limit))
    refuse_edges(edge_limit);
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
      Search<T, N> search(tree, hulls, most, reach);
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
  if (!within(surely_fits ? edge_limit : std::min(edge_limit, kUncounted), store)) {
    if (!within(edge_limit,
                [&](Search<T, N>& search, int64_t q) { return search.count(queries[q]); }))
      refuse_edges(edge_limit);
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
  Hulls<double, N> hulls(tree);
  // The tree's own order keeps a search's neighbours in the cache for the next.
  const bool own = queries == sources && query_count == source_count;
  parallel_ranges(query_count, std::max<int64_t>(1, 16384 / most), [&](int64_t begin, int64_t end) {
    Search<double, N> search(tree, hulls, most, reach);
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

void for_each_neighbourhood(
    const Coord<double, 4>* points, int64_t count,
    const std::function<void(int32_t, const std::vector<Neighbour>&)>& take) {
  using Packets = PacketSearch<kNeighbourhood>;
  if (count == 0) return;
  const Tree<double, 4> tree(points, count);
  const RangeBoxes boxes(tree);
  Hulls<double, 4> hulls(tree);
  parallel_ranges(count, 2048, [&](int64_t begin, int64_t end) {
    Packets packets(tree, boxes);
    Search<double, 4> alone(tree, hulls, kNeighbourhood, INFINITY);
    for (int64_t first = begin; first < end; first += Packets::kLanes) {
      const bool is_found = packets.search(first);
      for (int lane = 0; lane < Packets::kLanes && first + lane < end; ++lane) {
        const int32_t row = tree.points[first + lane].row;
        take(row, is_found ? packets.neighbours(lane) : alone(points[row]));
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
