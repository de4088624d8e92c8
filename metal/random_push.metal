// Adds each active event along its random stream. One thread per stream and column.
// Sums are 64-bit fixed point in two integer atomics, so their order cannot matter. A third word
// collects the kinds of value that have no fixed-point form: 1 for +inf, 2 for -inf, both for NaN.
// buffers: amounts, kinds, law, weights (from -1 to 1) -> out (zeroed)
// sizes: positions, columns, levels, weighted
#include "random.h"
const int column = thread_position_in_grid.x, stream = thread_position_in_grid.y;
const long given = amounts[at(stream, columns, column)];
const uint given_kind = kinds[at(stream, columns, column)];
if (given == 0 && given_kind == 0) return;
long position = -1;
for (uint counter = 0;; ++counter) {
  position += long(random_gap(law, levels, uint(stream), counter)) + 1;
  if (position >= positions) break;
  const float weight = weighted ? weights[random_level(law, uint(stream), uint(position))] : 1.0f;
  const ulong amount = ulong(weighted ? long(float(given) * weight) : given);
  const uint low = uint(amount), high = uint(amount >> 32);
  const uint kind = weight < 0.0f ? (given_kind >> 1 | given_kind << 1) & 3 : given_kind;
  device atomic<uint>* words = out + 3 * (position * columns + column);
  const uint before = atomic_fetch_add_explicit(words, low, memory_order_relaxed);
  const uint carry = before + low < before ? 1u : 0u;
  atomic_fetch_add_explicit(words + 1, high + carry, memory_order_relaxed);
  if (kind != 0) atomic_fetch_or_explicit(words + 2, kind, memory_order_relaxed);
}
