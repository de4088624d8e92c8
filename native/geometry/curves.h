// Space-filling curves through cells of one to four axes. The first axis is the most significant.
#pragma once

#include <cstdint>

namespace lattice {

struct Curve {
  const uint32_t* rows;  // [count][1 + axes]: the batch, then a cell of `depth` bits on each axis
  int64_t count;
  int axes, depth, batch_bits;
  bool hilbert;     // else the z-order
  bool transposed;  // the first two axes change places

  int bits() const { return batch_bits + axes * depth; }
};

// The batch, followed by the cell's place along the curve. It takes at most 64 bits.
void curve_codes(const Curve& curve, uint64_t* codes);

// The rows by rising code, which may take up to 128 bits. The sort is stable.
void curve_order(const Curve& curve, int32_t* order);

}  // namespace lattice
