// A sparse matrix times mostly-zero events: pushed from the active events or pulled over the
// targets, whichever is less work. A zero event contributes nothing, whatever its weight.
#pragma once

#include "kernels/segment.h"
#include "kernels/simd.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace lattice {
namespace {

LATTICE_INLINE float event_at(const Events& events, int64_t i) {
  if (events.bytes) return static_cast<const uint8_t*>(events.data)[i] != 0;
  const float value = static_cast<const float*>(events.data)[i];
  return events.binary ? value != 0 : value;
}

// Calls visit(source, column, value) for each non-zero event, skipping silence 32 bytes at a time.
template <class F>
void for_events(const Events& events, F visit) {
  const int64_t size = events.sources * events.columns, item = events.bytes ? 1 : 4;
  const int64_t minor = events.batch_major ? events.sources : events.columns;
  const char* data = static_cast<const char*>(events.data);
  for (int64_t first = 0, major = 0; first < size; first += 32 / item) {
    const int64_t count = lesser(32 / item, size - first);
    uint32_t active = 0;
    if (count * item == 32) {
      uint64_t words[4];
      memcpy(words, data + first * item, 32);
      if (!(words[0] | words[1] | words[2] | words[3])) continue;
      // MLX booleans are 0 or 1, and this product gathers the low bit of each byte.
      if (events.bytes)
        for (int w = 0; w < 4; ++w)
          active |= uint32_t((words[w] & 0x0101010101010101) * 0x0102040810204080 >> 56) << 8 * w;
    }
    if (!active)
      for (int i = 0; i < count; ++i) active |= uint32_t(event_at(events, first + i) != 0) << i;
    for (; active; active &= active - 1) {
      const int64_t i = first + __builtin_ctz(active);
      while (i >= (major + 1) * minor) ++major;
      const int64_t rest = i - major * minor;
      events.batch_major ? visit(rest, major, event_at(events, i))
                         : visit(major, rest, event_at(events, i));
    }
  }
}

// to[c][r] = value(r, c), in blocks that fit the cache.
template <class F>
void transpose(int64_t rows, int64_t cols, float* to, F value) {
  constexpr int64_t kBlock = 32;
  const int64_t across = ceil_div(cols, kBlock);
  parallel_ranges(ceil_div(rows, kBlock) * across, 32, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t r0 = block / across * kBlock, c0 = block % across * kBlock;
      for (int64_t c = c0, c1 = lesser(c0 + kBlock, cols); c < c1; ++c)
        for (int64_t r = r0, r1 = lesser(r0 + kBlock, rows); r < r1; ++r)
          to[c * rows + r] = value(r, c);
    }
  });
}

struct Event {
  int32_t source;
  float value;
};

// More terms than this are summed in float64, since float32's rounding would pile up.
constexpr int64_t kManyTerms = 4096;

template <class F>
void sum_wide(int64_t count, float* sums, F add) {
  double* wide = reinterpret_cast<double*>(scratch(2 * count));
  memset(wide, 0, count * sizeof(double));
  add(wide);
  for (int64_t i = 0; i < count; ++i) sums[i] = float(wide[i]);
}

// Where an edge's weight stands, or -1.
LATTICE_INLINE int64_t weight_place(const WeightedSegments& side, int64_t edge) {
  if (!side.order) return edge;
  return present(side.order[edge], side.segments.edges) ? side.order[edge] : -1;
}

template <class T>
LATTICE_INLINE float weight_at(const WeightedSegments& side, int64_t edge) {
  const int64_t place = weight_place(side, edge);
  return place < 0 ? 0 : scalar(static_cast<const T*>(side.weights) + place);
}

// Adds every event's connections to the result. spread(events, count, sums) does so for a run of
// one column's events, to floats or doubles. `active` events reach `work` connections in all, and
// one of them reaches a target at most `repeats` times.
template <class F>
void push_events(const Events& events, int64_t active, int64_t work, int64_t repeats,
                 int64_t targets, float* out, F spread) {
  const int64_t columns = events.columns;
  const Buffer starts((columns + 2) * sizeof(int64_t)), listed(active * sizeof(Event));
  int64_t* start = starts.as<int64_t>();
  memset(start, 0, (columns + 2) * sizeof(int64_t));
  if (columns > 1) for_events(events, [&](int64_t, int64_t c, float) { ++start[c + 2]; });
  for (int64_t c = 0; c < columns; ++c) start[c + 2] += start[c + 1];
  for_events(events, [&](int64_t source, int64_t c, float value) {
    if (start[c + 1] < active) listed.as<Event>()[start[c + 1]++] = {int32_t(source), value};
  });

  // Few columns with much work are split into parts, each with sums of its own.
  const int64_t worthwhile = work / (columns * (4 * targets + 16384));
  const int64_t parts = columns >= 4 || worthwhile < 2 ? 1 : worthwhile < 8 ? 2 : 4;
  const bool direct = parts == 1 && (columns == 1 || events.batch_major);
  const Buffer partial(direct ? 0 : columns * parts * targets * sizeof(float));
  float* sums = direct ? out : partial.as<float>();
  parallel_tasks(columns * parts, [&](int64_t task) {
    const int64_t c = task / parts, part = task % parts, count = start[c + 1] - start[c];
    const int64_t begin = count * part / parts, end = count * (part + 1) / parts;
    const auto add = [&](auto* to) {
      spread(listed.as<Event>() + start[c] + begin, end - begin, to);
    };
    if ((end - begin) * repeats > kManyTerms) return sum_wide(targets, sums + task * targets, add);
    memset(sums + task * targets, 0, targets * sizeof(float));
    add(sums + task * targets);
  });
  if (direct) return;
  for (int64_t task = 0; task < columns * parts; ++task)
    if (float *total = sums + task / parts * parts * targets, *part = sums + task * targets;
        task % parts)
      for_lanes(targets, [&]<int N>(int64_t t) {
        store<N>(total + t, load<N>(total + t) + load<N>(part + t));
      });
  if (columns == 1 || events.batch_major)
    for (int64_t c = 0; c < columns; ++c)
      convert(sums + c * parts * targets, out + c * targets, targets);
  else
    transpose(columns, targets, out,
              [=](int64_t c, int64_t t) { return sums[c * parts * targets + t]; });
}

// Calls pull(x, sums) with the events as float32 [source][column], for sums [target][column].
template <class F>
void pull_events(const Events& events, int64_t targets, float* out, F pull) {
  const int64_t sources = events.sources, columns = events.columns;
  const bool turned = events.batch_major && columns > 1;
  const bool usable = !turned && !events.bytes && !events.binary;
  const Buffer values(usable ? 0 : sources * columns * sizeof(float));
  const Buffer sums(turned ? targets * columns * sizeof(float) : 0);
  if (turned)
    transpose(columns, sources, values.as<float>(),
              [events](int64_t c, int64_t s) { return event_at(events, c * events.sources + s); });
  else if (!usable)
    parallel_ranges(sources * columns, row_grain(1), [&values, events](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) values.as<float>()[i] = event_at(events, i);
    });
  pull(usable ? static_cast<const float*>(events.data) : values.as<float>(),
       turned ? sums.as<float>() : out);
  if (turned)
    transpose(targets, columns, out,
              [&](int64_t t, int64_t c) { return sums.as<float>()[t * columns + c]; });
}

enum class Weights { shared, in_place, reordered };

template <class T, Weights kWeights, class Sum>
void push_rows(const EventProduct a, const Event* events, int64_t count, Sum* sums) {
  constexpr bool Shared = kWeights == Weights::shared;
  const Segments& rows = a.by_source.segments;
  const T* weights = static_cast<const T*>(a.by_source.weights);
  for (int64_t i = 0; i < count; ++i) {
    if (i + 1 < count) {
      const Range next = edges_of(rows, events[i + 1].source);
      const int64_t ahead = lesser(next.end - next.begin, 256);
      prefetch_row(rows.indices + next.begin, ahead);
      if (kWeights == Weights::in_place) prefetch_row(weights + next.begin, ahead);
      if (kWeights == Weights::reordered) prefetch_row(a.by_source.order + next.begin, ahead);
    }
    const Range edges = edges_of(rows, events[i].source);
    const float value = Shared ? events[i].value * scalar(weights) : events[i].value;
    _Pragma("GCC unroll 4") for (int64_t e = edges.begin; e < edges.end;
                                 ++e) if (const int32_t t = rows.indices[e]; present(t, a.targets))
        sums[t] += Shared ? value
                          : value * (kWeights == Weights::reordered ? weight_at<T>(a.by_source, e)
                                                                    : scalar(weights + e));
  }
}

template <class T>
void pull_rows(const EventProduct& a, const float* x, float* sums) {
  const Segments rows = a.by_target.segments;
  const WeightedSegments side = a.by_target;
  const int64_t columns = a.events.columns, sources = a.events.sources, step = !a.shared_weight;
  for_segments(rows, columns, [=](int64_t target, Range edges) {
    for_blocks(columns, [&]<int N, int V>(int64_t c) {
      Vec<N> total[V];
      const auto add_up = [&]<bool Select>() {
        for (int v = 0; v < V; ++v) total[v] = Vec<N>{};
        for (int64_t first = edges.begin; first < edges.end; first += kRun) {
          Vec<N> run[V] = {};
          for (int64_t e = first, last = lesser(first + kRun, edges.end); e < last; ++e) {
            const int32_t source = rows.indices[e];
            if (!present(source, sources)) continue;
            const float weight = weight_at<T>(side, e * step);
            for (int v = 0; v < V; ++v) {
              const Vec<N> value = load<N>(x + source * columns + c + v * N);
              run[v] += Select ? (value != 0 ? weight * value : Vec<N>{}) : weight * value;
            }
          }
          for (int v = 0; v < V; ++v) total[v] += run[v];
        }
      };
      add_up.template operator()<false>();
      // Only a NaN can come from a non-finite weight on a silent event: then select instead.
      IntVec<N> invalid{};
      for (int v = 0; v < V; ++v) invalid |= total[v] != total[v];
      bool again = false;
      for (int i = 0; i < N; ++i) again |= invalid[i] != 0;
      if (again) add_up.template operator()<true>();
      for (int v = 0; v < V; ++v) store<N>(sums + target * columns + c + v * N, total[v]);
    });
  });
}

// Events that count as 1 fit a bit each. A word then serves 32 columns and stays in the cache,
// where their float32 form would not.
template <class T>
void pull_bits(const EventProduct& a) {
  constexpr int kVectors = 32 / kLanes;
  const int64_t columns = a.events.columns, sources = a.events.sources, step = !a.shared_weight;
  const Buffer packed(ceil_div(columns, 32) * sources * sizeof(uint32_t));
  memset(packed.as<void>(), 0, ceil_div(columns, 32) * sources * sizeof(uint32_t));
  for_events(a.events, [&](int64_t source, int64_t c, float) {
    packed.as<uint32_t>()[c / 32 * sources + source] |= 1u << c % 32;
  });
  const Segments rows = a.by_target.segments;
  const WeightedSegments side = a.by_target;
  const int64_t target_step = a.events.batch_major ? 1 : columns;
  const int64_t column_step = a.events.batch_major ? a.targets : 1;
  for_segments(rows, ceil_div(columns, 8),
               [=, bits = packed.as<uint32_t>(), out = a.out](int64_t target, Range edges) {
                 BitVec<> lane_bits[kVectors];
                 for (int i = 0; i < 32; ++i) lane_bits[i / kLanes][i % kLanes] = 1u << i;
                 for (int64_t first = 0; first < columns; first += 32) {
                   const uint32_t* words = bits + first / 32 * sources;
                   Vec<> total[kVectors] = {};
                   for (int64_t e = edges.begin; e < edges.end;) {
                     Vec<> run[kVectors] = {};
                     for (const int64_t last = lesser(e + kRun, edges.end); e < last; ++e) {
                       if (!present(rows.indices[e], sources)) continue;
                       const BitVec<> word = BitVec<>{} + words[rows.indices[e]];
                       const IntVec<> weight = (IntVec<>)splat(weight_at<T>(side, e * step));
                       LATTICE_UNROLL for (int v = 0; v < kVectors; ++v) run[v] +=
                           (Vec<>)(weight & ((word & lane_bits[v]) != 0));
                     }
                     LATTICE_UNROLL for (int v = 0; v < kVectors; ++v) total[v] += run[v];
                   }
                   float sums[32];
                   LATTICE_UNROLL for (int v = 0; v < kVectors; ++v)
                       store(sums + v * kLanes, total[v]);
                   for (int64_t c = first; c < lesser(first + 32, columns); ++c)
                     out[target * target_step + c * column_step] = sums[c - first];
                 }
               });
}

void event_product(const EventProduct& a) {
  if (a.targets == 0 || a.events.columns == 0) return;
  int64_t active = 0, work = 0, longest = 0;
  bool push = a.by_source.segments.offsets;
  if (push)
    for_events(a.events, [&](int64_t source, int64_t, float) {
      const Range edges = edges_of(a.by_source.segments, source);
      ++active, work += edges.end - edges.begin,
          longest = greater(longest, edges.end - edges.begin);
    });
  // The cost of pulling one connection for all columns, in units of pushing it for one.
  const bool as_bits = (a.events.bytes || a.events.binary) && a.events.columns > 2;
  const double pull_cost =
      as_bits ? 1.2 * ceil_div(a.events.columns, 32) : 0.6 + a.events.columns / 10.0;
  constexpr int kScattered = 3;  // what fetching a weight from elsewhere adds
  if (push && a.by_target.segments.offsets)
    push = work * (a.by_source.order ? 1 + kScattered : 1) + 8 * active <
           a.by_target.segments.edges * (pull_cost + (a.by_target.order ? kScattered : 0));
  with_type(a.type, [&]<class T>() {
    if (!push && as_bits) return pull_bits<T>(a);
    if (!push)
      return pull_events(a.events, a.targets, a.out,
                         [&](const float* x, float* sums) { pull_rows<T>(a, x, sums); });
    push_events(a.events, active, work, ceil_div(longest, a.targets), a.targets, a.out,
                [&](const Event* events, int64_t count, auto* sums) {
                  if (a.shared_weight) return push_rows<T, Weights::shared>(a, events, count, sums);
                  if (a.by_source.order)
                    return push_rows<T, Weights::reordered>(a, events, count, sums);
                  push_rows<T, Weights::in_place>(a, events, count, sums);
                });
  });
}

}  // namespace
}  // namespace lattice
