// Changes the weights of the edges that active events touch, and no others.
#pragma once

#include "kernels/event.h"

namespace lattice {
namespace {

template <class T>
void update_edges(const EventUpdate a, int64_t source) {
  const Range edges = edges_of(a.by_source.segments, source);
  T* const weights = static_cast<T*>(a.out);
  if (a.by_source.order)
    for (int64_t e = edges.begin; e < edges.end; ++e)
      __builtin_prefetch(weights + a.by_source.order[e], 1);
  for (int64_t e = edges.begin; e < edges.end; ++e) {
    const int64_t place = weight_place(a.by_source, e);
    const int32_t target = a.by_source.segments.indices[e];
    if (place < 0 || !present(target, a.targets)) continue;
    const float sum = scalar(weights + place) + a.trace[target];
    const float raised = sum < a.low ? a.low : sum;
    store<1>(weights + place, splat<1>(raised > a.high ? a.high : raised));
  }
}

void event_update(const EventUpdate& a) {
  const Segments& rows = a.by_source.segments;
  if (const int64_t item = bytes_of(a.type); a.out != a.by_source.weights)
    parallel_ranges(rows.edges, 1 << 17, [&](int64_t begin, int64_t end) {
      memcpy(static_cast<char*>(a.out) + begin * item,
             static_cast<const char*>(a.by_source.weights) + begin * item, (end - begin) * item);
    });
  const Buffer listed(a.events.sources * sizeof(int32_t));
  int64_t active = 0;
  for_events(a.events, [&](int64_t source, int64_t, float) {
    if (active < a.events.sources) listed.as<int32_t>()[active++] = source;
  });
  // An edge has one source, so the tasks write apart.
  const int64_t grain = greater(1, 8192 / (1 + rows.edges / greater(rows.count, 1)));
  with_type(a.type, [&]<class T>() {
    parallel_ranges(active, grain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) update_edges<T>(a, listed.as<int32_t>()[i]);
    });
  });
}

}  // namespace
}  // namespace lattice
