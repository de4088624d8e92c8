// Adds each active event along its random stream. One thread per stream and column.
// Sums are 64-bit fixed point in two integer atomics, so their order cannot matter. A third word
// collects the kinds of value that have no fixed-point form: 1 for +inf, 2 for -inf, both for NaN.
// buffers: amounts, kinds, law -> out (zeroed); sizes: positions, columns, levels
#include "random.h"
const int column = thread_position_in_grid.x, stream = thread_position_in_grid.y;
const ulong amount = ulong(amounts[at(stream, columns, column)]);
const uint kind = kinds[at(stream, columns, column)], low = uint(amount), high = uint(amount >> 32);
if (amount == 0 && kind == 0) return;
long position = -1;
for (uint counter = 0;; ++counter) {
  position += long(random_gap(law, levels, uint(stream), counter)) + 1;
  if (position >= positions) break;
  device atomic<uint>* words = out + 3 * (position * columns + column);
  const uint before = atomic_fetch_add_explicit(words, low, memory_order_relaxed);
  const uint carry = before + low < before ? 1u : 0u;
  atomic_fetch_add_explicit(words + 1, high + carry, memory_order_relaxed);
  if (kind != 0) atomic_fetch_or_explicit(words + 2, kind, memory_order_relaxed);
}
