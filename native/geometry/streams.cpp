#include "geometry/streams.h"

#include <algorithm>
#include <stdexcept>

#include "runtime/pool.h"

namespace lattice {
namespace {

// Calls visit(stream, number, position) for every connection.
template <class F>
void for_connections(const RandomStreams& streams, F visit) {
  const int64_t grain = std::max<int64_t>(1, 16384 / expected_connections(streams));
  parallel_ranges(streams.count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t stream = begin; stream < end; ++stream) {
      int32_t number = 0;
      walk_stream(streams, stream, [&](int64_t position) {
        visit(stream, number, position);
        if (++number % (1 << 20) == 0) check_interrupt();
      });
    }
  });
}

}  // namespace

void count_connections(const RandomStreams& streams, int32_t* offsets) {
  std::fill_n(offsets, streams.count + 1, 0);
  for_connections(streams,
                  [=](int64_t s, int32_t number, int64_t) { offsets[s + 1] = number + 1; });
  for (int64_t s = 0; s < streams.count; ++s)
    if (__builtin_add_overflow(offsets[s], offsets[s + 1], &offsets[s + 1]))
      throw std::invalid_argument("a stored matrix holds at most 2^31 - 1 entries");
}

void list_connections(const RandomStreams& streams, const int32_t* offsets, int32_t* positions) {
  for_connections(streams, [=](int64_t s, int32_t number, int64_t position) {
    positions[offsets[s] + number] = position;
  });
}

}  // namespace lattice
