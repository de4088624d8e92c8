// Products with a random matrix that is never stored; see geometry/streams.h.
#pragma once

#include "kernels/event.h"

namespace lattice {
namespace {

void random_product(const RandomProduct& a) {
  const RandomStreams& s = a.streams;
  const int64_t columns = a.events.columns;
  if (columns == 0 || (a.push ? s.length : s.count) == 0) return;
  if (a.push) {
    int64_t active = 0;
    for_events(a.events, [&](int64_t, int64_t, float) { ++active; });
    return push_events(a.events, active, 8 * active * expected_connections(s), s.length, a.out,
                       [&](const Event* events, int64_t count, float* sums) {
                         for (const Event* e = events; e < events + count; ++e)
                           walk_stream(s, e->source, [&](int64_t t) { sums[t] += e->value; });
                       });
  }
  pull_events(a.events, s.count, a.out, [&](const float* x, float* sums) {
    parallel_ranges(s.count, row_grain(expected_connections(s)), [&](int64_t begin, int64_t end) {
      memset(sums + begin * columns, 0, (end - begin) * columns * sizeof(float));
      for (int64_t stream = begin; stream < end; ++stream)
        walk_stream(s, stream, [=, sum = sums + stream * columns](int64_t source) {
          for_lanes(columns, [&]<int N>(int64_t c) {
            store<N>(sum + c, load<N>(sum + c) + load<N>(x + source * columns + c));
          });
        });
    });
  });
}

}  // namespace
}  // namespace lattice
