#include "geometry/tables.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

#include "runtime/interrupt.h"
#include "runtime/pool.h"

namespace lattice {

constexpr int64_t kBlock = 2048;

void invert_table(const int32_t* table, int64_t taps, int64_t outputs, int64_t sources,
                  int32_t* inverse) {
  parallel_tasks(taps, [=](int64_t tap) {
    int32_t *out = inverse + tap * sources, unused;
    std::fill_n(out, sources, -1);
    for (int64_t o = 0; o < outputs; ++o) {
      const uint32_t source = table[tap * outputs + o];
      *(source < sources ? out + source : &unused) = int32_t(o);
    }
  });
}

void count_groups(const int32_t* keys, int64_t count, int64_t groups, int32_t* offsets) {
  std::fill_n(offsets, groups + 1, 0);
  for (int64_t i = 0; i < count; ++i) {
    if (i % kInterruptStep == 0) check_interrupt();
    if (uint32_t(keys[i]) < groups) ++offsets[keys[i] + 1];
  }
  for (int64_t g = 0; g < groups; ++g) offsets[g + 1] += offsets[g];
}

void fill_groups(const int32_t* keys, int64_t count, int64_t groups, int32_t* offsets,
                 int32_t* order) {
  // Each offset runs to the end of its group, which is the start of the next.
  for (int64_t i = 0; i < count; ++i) {
    if (i % kInterruptStep == 0) check_interrupt();
    if (uint32_t(keys[i]) < groups) order[offsets[keys[i]]++] = int32_t(i);
  }
  std::copy_backward(offsets, offsets + groups, offsets + groups + 1);
  offsets[0] = 0;
}

void count_edges(const int32_t* table, int64_t taps, int64_t outputs, int32_t* offsets) {
  parallel_ranges(outputs, kBlock, [=](int64_t begin, int64_t end) {
    std::fill(offsets + begin + 1, offsets + end + 1, 0);
    for (int64_t tap = 0; tap < taps; ++tap)
      for (int64_t o = begin; o < end; ++o) offsets[o + 1] += table[tap * outputs + o] >= 0;
  });
  offsets[0] = 0;
  for (int64_t o = 0; o < outputs; ++o)
    if (__builtin_add_overflow(offsets[o], offsets[o + 1], &offsets[o + 1]))
      throw std::length_error("an edge list holds at most 2^31 - 1 edges");
}

void fill_edges(const int32_t* table, int64_t taps, int64_t outputs, const int32_t* offsets,
                int32_t* sources, int32_t* edge_taps) {
  parallel_ranges(outputs, kBlock, [=](int64_t begin, int64_t end) {
    for (int64_t o = begin; o < end; ++o)
      for (int64_t tap = 0, e = offsets[o]; e < offsets[o + 1] && tap < taps; ++tap) {
        sources[e] = table[tap * outputs + o], edge_taps[e] = int32_t(tap);
        e += sources[e] >= 0;
      }
  });
}

}  // namespace lattice
