#include "geometry/curves.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "runtime/pool.h"

namespace lattice {
namespace {

constexpr int kBlock = 256;  // rows that are coded side by side, for the vector unit

// Skilling's construction: undoes the turns and mirrorings of each level, from the top down.
void untwist(uint32_t (*cell)[kBlock], int axes, int depth) {
  for (int level = depth - 1; level > 0; --level) {
    const uint32_t low = (1u << level) - 1;
    for (int i = 0; i < kBlock; ++i) cell[0][i] ^= low & -(cell[0][i] >> level & 1);
    for (int axis = 1; axis < axes; ++axis)
      for (int i = 0; i < kBlock; ++i) {
        const uint32_t set = -(cell[axis][i] >> level & 1);
        const uint32_t traded = (cell[0][i] ^ cell[axis][i]) & low & ~set;
        cell[0][i] ^= traded | (low & set);
        cell[axis][i] ^= traded;
      }
  }
}

template <class Code>
void encode(const Curve& c, Code* codes) {
  parallel_ranges(c.count, 16 * kBlock, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kBlock) {
      const int count = std::min<int64_t>(kBlock, end - first);
      const uint32_t* rows = c.rows + first * (1 + c.axes);
      uint32_t cell[4][kBlock] = {}, parity[kBlock] = {};
      Code code[kBlock] = {};
      for (int i = 0; i < count; ++i) {
        code[i] = rows[i * (1 + c.axes)];
        for (int axis = 0; axis < c.axes; ++axis)
          cell[c.transposed && c.axes > 1 && axis < 2 ? 1 - axis : axis][i] =
              rows[i * (1 + c.axes) + 1 + axis];
      }
      if (c.hilbert) untwist(cell, c.axes, c.depth);
      const uint32_t carried = c.hilbert;  // a Hilbert code's bit is the parity of those so far
      for (int level = c.depth - 1; level >= 0; --level)
        for (int axis = 0; axis < c.axes; ++axis)
          for (int i = 0; i < kBlock; ++i) {
            parity[i] = (parity[i] & carried) ^ (cell[axis][i] >> level & 1);
            code[i] = code[i] << 1 | parity[i];
          }
      std::copy_n(code, count, codes + first);
    }
  });
}

// A radix sort, from the lowest digit up.
template <class Code>
void sort_by_code(const Curve& c, int32_t* order) {
  std::vector<Code> codes(c.count), moved_codes(c.count);
  std::vector<int32_t> rows(c.count), moved_rows(c.count);
  encode(c, codes.data());
  std::iota(rows.begin(), rows.end(), 0);
  const int passes = std::max(1, (c.bits() + 10) / 11), width = (c.bits() + passes - 1) / passes;
  for (int shift = 0; shift < c.bits(); shift += width) {
    check_interrupt();
    const auto digit = [&](Code code) { return uint32_t(code >> shift) & ((1u << width) - 1); };
    std::vector<int32_t> next(1 << width);
    for (const Code code : codes) ++next[digit(code)];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
    for (int64_t i = 0; i < c.count; ++i) {
      const int32_t to = next[digit(codes[i])]++;
      moved_codes[to] = codes[i], moved_rows[to] = rows[i];
    }
    codes.swap(moved_codes), rows.swap(moved_rows);
  }
  std::copy(rows.begin(), rows.end(), order);
}

}  // namespace

void curve_codes(const Curve& curve, uint64_t* codes) { encode(curve, codes); }

void curve_order(const Curve& curve, int32_t* order) {
  if (curve.bits() <= 32) return sort_by_code<uint32_t>(curve, order);
  if (curve.bits() <= 64) return sort_by_code<uint64_t>(curve, order);
  sort_by_code<unsigned __int128>(curve, order);
}

}  // namespace lattice
