// A random matrix that is never stored. Each stream (a row or a column) skips from one connection
// to the next by geometric gaps. All of it is integer arithmetic, so every back end draws the same
// matrix; docs/events.md gives the definition.
#pragma once

#include "kernels/event.h"

namespace lattice {
namespace {

LATTICE_INLINE uint32_t scramble(uint32_t h) {
  h = (h ^ h >> 16) * 0x85ebca6bu;
  h = (h ^ h >> 13) * 0xc2b2ae35u;
  return h ^ h >> 16;
}

// Calls visit(position) for each connection of a stream, in rising order.
template <class F>
LATTICE_INLINE void walk_stream(const RandomStreams& s, uint32_t stream, F visit) {
  constexpr int kDraws = 32;  // drawn side by side, for the vector unit
  const uint32_t first_key = scramble(scramble(stream) ^ s.seed[0]);
  const uint32_t second_key = scramble(stream * 0x9e3779b9u + s.seed[1]);
  int64_t position = -1;
  for (uint32_t counter = 0;; counter += kDraws) {
    uint32_t draw[kDraws], survival[kDraws], gap[kDraws];
    for (int i = 0; i < kDraws; ++i) {
      draw[i] = scramble(scramble(counter + i + first_key) ^ second_key);
      survival[i] = 0xffffffffu, gap[i] = 0;
    }
    // The longest gap whose chance of survival exceeds the draw, found bit by bit.
    for (int level = s.levels - 1; level >= 0; --level)
      for (int i = 0; i < kDraws; ++i) {
        const uint32_t longer = uint64_t(survival[i]) * s.survival[level] >> 32;
        const uint32_t taken = -uint32_t(longer > draw[i]);
        survival[i] = (longer & taken) | (survival[i] & ~taken);
        gap[i] |= taken & 1u << level;
      }
    for (int i = 0; i < kDraws; ++i) {
      if ((position += int64_t(gap[i]) + 1) >= s.length) return;
      visit(position);
    }
  }
}

int64_t expected_connections(const RandomStreams& s) {
  return 32 + int64_t(s.length * (s.levels ? 1 - s.survival[0] * 0x1p-32 : 1));
}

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

void random_rows(const RandomRows& a) {
  const int64_t grain = row_grain(expected_connections(a.streams));
  parallel_ranges(a.streams.count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t stream = begin; stream < end; ++stream) {
      int32_t count = 0;
      int32_t* out = a.indices ? a.indices + a.offsets[stream] : nullptr;
      walk_stream(a.streams, stream, [&](int64_t position) {
        if (out) out[count] = position;
        if (++count % (1 << 20) == 0) check_interrupt();
      });
      if (a.counts) a.counts[stream] = count;
    }
  });
}

}  // namespace
}  // namespace lattice
