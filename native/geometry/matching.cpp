#include "geometry/matching.h"

#include <algorithm>
#include <cmath>

#include "runtime/pool.h"

namespace lattice {
namespace {

constexpr int64_t kRun = 32;  // scores that are passed over at once

double squared_distance(const double* a, const double* b, int64_t channels) {
  double sums[4] = {};
  int64_t c = 0;
  for (; c + 4 <= channels; c += 4)
    for (int i = 0; i < 4; ++i) sums[i] += (a[c + i] - b[c + i]) * (a[c + i] - b[c + i]);
  for (; c < channels; ++c) sums[0] += (a[c] - b[c]) * (a[c] - b[c]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

void sift(const MatchBlock& block, int64_t query, int64_t most, Match* best) {
  const float* scores = block.scores + query * block.source_count;
  const auto least_score = [&] {
    return std::nextafter(float((block.offsets[query] - best[0][0]) / 2), -INFINITY);
  };
  float least = least_score();
  for (int64_t begin = 0; begin < block.source_count && best[0][0] > 0; begin += kRun) {
    const int64_t end = std::min(begin + kRun, block.source_count);
    int passing = 0;
    for (int64_t s = begin; s < end; ++s) passing += scores[s] >= least;
    for (int64_t s = begin; passing && s < end; ++s) {
      if (scores[s] < least) continue;
      const Match match{squared_distance(block.queries + query * block.channels,
                                         block.sources + s * block.channels, block.channels),
                        double(block.first_row + s)};
      if (!(match < best[0])) continue;
      std::pop_heap(best, best + most);
      best[most - 1] = match;
      std::push_heap(best, best + most);
      least = least_score();
    }
  }
}

}  // namespace

void sift_matches(const MatchBlock& block, int64_t most, Match* best) {
  parallel_ranges(block.query_count, 64, [&](int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query) sift(block, query, most, best + query * most);
  });
}

}  // namespace lattice
