#include "geometry/curves.h"

#include <algorithm>
#include <bit>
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

// A Hilbert code's bit is the parity of those so far: of the higher levels, and the earlier axes.
void add_parities(uint32_t (*cell)[kBlock], int axes) {
  for (int axis = 1; axis < axes; ++axis)
    for (int i = 0; i < kBlock; ++i) cell[axis][i] ^= cell[axis - 1][i];
  uint32_t higher[kBlock];
  for (int i = 0; i < kBlock; ++i) {
    higher[i] = cell[axes - 1][i] >> 1;
    for (int shift = 1; shift < 32; shift *= 2) higher[i] ^= higher[i] >> shift;
  }
  for (int axis = 0; axis < axes; ++axis)
    for (int i = 0; i < kBlock; ++i) cell[axis][i] ^= higher[i];
}

// Only the lowest `levels` of each cell are coded. Rows that agree above them keep their order.
template <class Code>
void encode(const Curve& c, int levels, Code* codes) {
  uint32_t spread[256] = {};  // a byte's bits, `axes` apart
  for (int byte = 1; byte < 256; ++byte) spread[byte] = spread[byte >> 1] << c.axes | (byte & 1);
  const uint32_t kept = (uint64_t{1} << levels) - 1;
  const int bits = levels * c.axes;
  parallel_ranges(c.count, 16 * kBlock, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kBlock) {
      const int count = std::min<int64_t>(kBlock, end - first);
      const uint32_t* rows = c.rows + first * (1 + c.axes);
      uint32_t cell[4][kBlock] = {};
      for (int axis = 0; axis < c.axes; ++axis) {
        uint32_t* own = cell[c.transposed && c.axes > 1 && axis < 2 ? 1 - axis : axis];
        for (int i = 0; i < count; ++i) own[i] = rows[i * (1 + c.axes) + 1 + axis];
      }
      if (c.hilbert) untwist(cell, c.axes, c.depth), add_parities(cell, c.axes);
      Code* const code = codes + first;
      for (int i = 0; i < count; ++i)
        code[i] = c.batch_bits ? Code(rows[i * (1 + c.axes)]) << bits : 0;
      for (int level = 0; level < levels; level += 8)
        for (int axis = 0; axis < c.axes; ++axis) {
          const int shift = level * c.axes + c.axes - 1 - axis;
          for (int i = 0; i < count; ++i)
            code[i] |= Code(spread[(cell[axis][i] & kept) >> level & 255]) << shift;
        }
    }
  });
}

// The levels below those on which all rows agree.
int varying_levels(const Curve& c) {
  uint32_t differences = 0;
  for (int axis = 1; axis <= c.axes; ++axis)
    for (int64_t row = 1; row < c.count; ++row)
      differences |= c.rows[row * (1 + c.axes) + axis] ^ c.rows[axis];
  return std::min<int>(std::bit_width(differences), c.depth);
}

// A radix sort, from the lowest digit up.
template <class Code>
void sort_by_code(const Curve& c, int levels, int32_t* order) {
  const int bits = c.batch_bits + levels * c.axes;
  std::vector<Code> codes(c.count), moved_codes(c.count);
  std::vector<int32_t> rows(c.count), moved_rows(c.count);
  encode(c, levels, codes.data());
  std::iota(rows.begin(), rows.end(), 0);
  const int passes = std::max(1, (bits + 10) / 11), width = (bits + passes - 1) / passes;
  for (int shift = 0; shift < bits; shift += width) {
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

void curve_codes(const Curve& curve, uint64_t* codes) { encode(curve, curve.depth, codes); }

void curve_order(const Curve& curve, int32_t* order) {
  const int levels = varying_levels(curve), bits = curve.batch_bits + levels * curve.axes;
  if (bits <= 32) return sort_by_code<uint32_t>(curve, levels, order);
  if (bits <= 64) return sort_by_code<uint64_t>(curve, levels, order);
  sort_by_code<unsigned __int128>(curve, levels, order);
}

}  // namespace lattice
