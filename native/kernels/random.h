// Products with a random matrix that is never stored; see geometry/streams.h.
#pragma once

#include "kernels/event.h"

namespace lattice {
namespace {

// Calls visit(position, weight) for each connection of a stream.
template <class F>
LATTICE_INLINE void walk_weighted(const RandomProduct& a, uint32_t stream, F visit) {
  const LevelDraws level(a.streams, stream);
  walk_stream(a.streams, stream,
              [&](int64_t at) { visit(at, a.levels ? a.levels[level(at)] : 1); });
}

void random_product(const RandomProduct& a) {
  const RandomStreams& s = a.streams;
  const int64_t columns = a.events.columns;
  if (columns == 0 || (a.push ? s.length : s.count) == 0) return;
  if (a.push) {
    int64_t active = 0;
    for_events(a.events, [&](int64_t, int64_t, float) { ++active; });
    // Only some of the events reach any one target.
    const int64_t repeats = active * expected_connections(s) > kManyTerms * s.length;
    return push_events(a.events, active, 8 * active * expected_connections(s), repeats, s.length,
                       a.out, [&](const Event* events, int64_t count, auto* sums) {
                         for (const Event* e = events; e < events + count; ++e)
                           walk_weighted(a, e->source,
                                         [&](int64_t t, float w) { sums[t] += e->value * w; });
                       });
  }
  pull_events(a.events, s.count, a.out, [&](const float* x, float* sums) {
    parallel_ranges(s.count, row_grain(expected_connections(s)), [&](int64_t begin, int64_t end) {
      memset(sums + begin * columns, 0, (end - begin) * columns * sizeof(float));
      for (int64_t stream = begin; stream < end; ++stream)
        if (float* sum = sums + stream * columns; expected_connections(s) > kManyTerms)
          sum_wide(columns, sum, [&](double* wide) {
            walk_weighted(a, stream, [=](int64_t source, float w) {
              for (int64_t c = 0; c < columns; ++c) wide[c] += w * x[source * columns + c];
            });
          });
        else
          walk_weighted(a, stream, [=](int64_t source, float w) {
            for_lanes(columns, [&]<int N>(int64_t c) {
              store<N>(sum + c, load<N>(sum + c) + w * load<N>(x + source * columns + c));
            });
          });
    });
  });
}

}  // namespace
}  // namespace lattice
