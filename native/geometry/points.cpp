#include "geometry/points.h"

#include <cmath>
#include <limits>

#include "geometry/kdtree.h"
#include "geometry/principal.h"

namespace lattice {
namespace {

// Each node knows its point that is farthest from the samples. A new sample need only visit the
// nodes whose box is nearer to it than that.
template <size_t N>
class Sampler {
  using Points = Tree<double, N>;

 public:
  Sampler(const Points& tree, int64_t begin, int64_t end)
      : tree(tree),
        begin(begin),
        end(end),
        distances(large_vector(end - begin, std::numeric_limits<double>::infinity())),
        nodes(large_vector<Node>(
            2 * std::bit_ceil(uint64_t(end - begin + Points::kLeaf - 1) / Points::kLeaf))) {
    describe(1, begin, end);
  }

  int32_t next() {
    const Farthest chosen = nodes[1].farthest;
    prefetch_path(chosen.place);
    distances[chosen.place - begin] = -1;
    sample = tree.points[chosen.place].coord(), place = chosen.place;
    update(1, begin, end);
    return chosen.row;
  }

 private:
  struct Farthest {
    double distance;
    int32_t row, place;

    bool beats(const Farthest& other) const {
      return distance > other.distance || (distance == other.distance && row < other.row);
    }
  };
  struct alignas(N == 4 ? 64 : 16) Node {
    std::array<double, N - 1> low, high;
    Farthest farthest;
  };

  void describe(int64_t node, int64_t first, int64_t last) {
    Node& own = nodes[node];
    if (last - first <= Points::kLeaf) {
      const auto box = tree.bounds(first, last);
      for (size_t a = 1; a < N; ++a) own.low[a - 1] = box.low[a], own.high[a - 1] = box.high[a];
      return scan(own, first, last,
                  [](int64_t) { return std::numeric_limits<double>::infinity(); });
    }
    describe(2 * node, first, (first + last) / 2), describe(2 * node + 1, (first + last) / 2, last);
    for (size_t a = 0; a < N - 1; ++a) {
      own.low[a] = std::min(nodes[2 * node].low[a], nodes[2 * node + 1].low[a]);
      own.high[a] = std::max(nodes[2 * node].high[a], nodes[2 * node + 1].high[a]);
    }
    inherit(node);
  }

  // What the update is sure to read, asked for all at once.
  void prefetch_path(int64_t target) const {
    int64_t first = begin, last = end;
    for (int64_t node = 1; last - first > Points::kLeaf;) {
      __builtin_prefetch(&nodes[2 * node]), __builtin_prefetch(&nodes[2 * node + 1]);
      const int64_t middle = (first + last) / 2, upper = target >= middle;
      first = upper ? middle : first, last = upper ? last : middle, node = 2 * node + upper;
    }
    for (int64_t i = std::max(begin, first - 8); i < std::min(end, last + 8); i += 2)
      __builtin_prefetch(&tree.points[i]), __builtin_prefetch(&distances[i - begin]);
  }

  void inherit(int64_t node) {
    nodes[node].farthest =
        nodes[2 * node + nodes[2 * node + 1].farthest.beats(nodes[2 * node].farthest)].farthest;
  }

  template <class F>
  void scan(Node& leaf, int64_t first, int64_t last, F distance_of) {
    double* own = distances.data() + (first - begin);
    double most = -1;
    for (int64_t i = 0; i < last - first; ++i)
      most = std::max(most, own[i] = std::min(own[i], distance_of(first + i)));
    uint64_t lowest = UINT64_MAX;
    for (int64_t i = first; i < last; ++i)
      lowest = std::min(lowest,
                        uint64_t(tree.points[i].row) << 32 | i | -uint64_t(own[i - first] < most));
    leaf.farthest = {most, int32_t(lowest >> 32), int32_t(lowest)};
  }

  bool reaches(const Node& node) const {
    double sum = 0;
    for (size_t a = 1; a < N; ++a) {
      const double side =
          sample[a] - std::min(std::max(sample[a], node.low[a - 1]), node.high[a - 1]);
      sum += side * side;
    }
    return sum < node.farthest.distance || node.farthest.place == place;
  }

  void update(int64_t node, int64_t first, int64_t last) {
    if (last - first <= Points::kLeaf)
      return scan(nodes[node], first, last,
                  [&](int64_t i) { return squared_distance(tree.points[i].coord(), sample); });
    if (reaches(nodes[2 * node])) update(2 * node, first, (first + last) / 2);
    if (reaches(nodes[2 * node + 1])) update(2 * node + 1, (first + last) / 2, last);
    inherit(node);
  }

  const Points& tree;
  const int64_t begin, end;
  std::vector<double> distances;  // squared, to the nearest sample; -1 for a sample itself
  std::vector<Node> nodes;        // node n has the children 2n and 2n + 1
  Coord<double, N> sample{};
  int32_t place = 0;
};

std::array<double, 3> least_direction(Square<3> scatter) {
  const Square<3> directions = diagonalize(scatter);
  int least = 2;
  for (int i = 1; i >= 0; --i) least = scatter[i][i] < scatter[least][least] ? i : least;
  return directions[least];
}

}  // namespace

template <size_t N>
void farthest_points(const Coord<double, N>* points, int64_t count, const int32_t* offsets,
                     int32_t* rows) {
  const Tree<double, N> tree(points, count);
  parallel_tasks(tree.batches.size(), [&](int64_t b) {
    const auto& batch = tree.batches[b];
    Sampler<N> sampler(tree, batch.begin, batch.end);
    for (int64_t i = offsets[int64_t(batch.index)]; i < offsets[int64_t(batch.index) + 1]; ++i) {
      if (i % 1024 == 0) check_interrupt();
      rows[i] = sampler.next();
    }
  });
}

template void farthest_points(const Coord<double, 4>*, int64_t, const int32_t*, int32_t*);
template void farthest_points(const Coord<double, 5>*, int64_t, const int32_t*, int32_t*);

void surface_normals(const Coord<double, 4>* points, const int32_t* rows, int64_t count,
                     int64_t width, float* normals) {
  parallel_ranges(count, 1024, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int32_t* own = rows + i * width;
      Spread<3> spread;
      for (int64_t n = 0; n < width && own[n] >= 0; ++n) {
        const auto &point = points[own[n]], &first = points[own[0]];
        spread.add({point[1] - first[1], point[2] - first[2], point[3] - first[3]});
      }
      const auto normal = least_direction(spread.count < 3 ? Square<3>{} : spread.scatter());
      std::copy_n(normal.begin(), 3, normals + 3 * i);
    }
  });
}

}  // namespace lattice
