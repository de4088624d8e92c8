#include "geometry/plans.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "runtime/pool.h"

namespace lattice {
namespace {

constexpr int64_t kBlock = 2048;

// Rows are sorted in runs: a run stays in one core's cache here, and in the GPU's later.
constexpr int64_t kMostSorted = 49152;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A stable sort by `bits` bits of the high halves. It returns whichever array has the result.
uint64_t* radix_sort(uint64_t* items, uint64_t* spare, int64_t count, int bits) {
  const int passes = ceil_div(bits, 11), width = ceil_div(bits, passes);
  const uint64_t digit = (uint64_t{1} << width) - 1;
  for (int shift = 32; shift < 32 + bits; shift += width) {
    std::array<int32_t, 2048> next{};
    for (int64_t i = 0; i < count; ++i) ++next[items[i] >> shift & digit];
    std::exclusive_scan(next.begin(), next.begin() + digit + 1, next.begin(), 0);
    for (int64_t i = 0; i < count; ++i) spare[next[items[i] >> shift & digit]++] = items[i];
    std::swap(items, spare);
  }
  return items;
}

// The position of a word in the Gray code, in which neighbours differ by one bit.
uint32_t gray_rank(uint32_t code) {
  for (int shift = 1; shift < 32; shift *= 2) code ^= code >> shift;
  return code;
}

}  // namespace

TapMasks::TapMasks(const int32_t* table, int64_t taps, int64_t rows)
    : taps_(taps),
      rows_(rows),
      masks_(words() * rows * sizeof(uint32_t)),
      block_starts_(taps * ceil_div(rows, kBlock) + 1) {
  const int64_t blocks = ceil_div(rows, kBlock);
  parallel_ranges(rows, kBlock, [&](int64_t begin, int64_t end) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int32_t* __restrict sources = table + tap * rows;
      uint32_t* __restrict masks = masks_.as<uint32_t>() + tap / 32 * rows;
      if (tap % 32 == 0) std::fill(masks + begin, masks + end, 0);
      const uint32_t bit = uint32_t{1} << tap % 32;
      int32_t absent = 0;
      for (int64_t row = begin; row < end; ++row) {
        const int32_t missing = sources[row] >> 31;
        masks[row] |= bit & ~missing, absent -= missing;
      }
      block_starts_[tap * blocks + begin / kBlock] = end - begin - absent;
    }
  });
  std::exclusive_scan(block_starts_.begin(), block_starts_.end(), block_starts_.begin(),
                      int64_t{0});
  for (int64_t tap = 0; tap <= taps; ++tap) tap_starts_.push_back(block_starts_[tap * blocks]);
}

void TapMasks::sort_rows(int32_t* order, uint32_t* masks) const {
  // The commonest taps decide last: a rare one, kept to few fragments, is skipped by all the
  // others.
  std::vector<int64_t> by_rarity(taps_);
  std::iota(by_rarity.begin(), by_rarity.end(), 0);
  std::stable_sort(by_rarity.begin(), by_rarity.end(), [&](int64_t a, int64_t b) {
    return tap_starts_[a + 1] - tap_starts_[a] < tap_starts_[b + 1] - tap_starts_[b];
  });
  // A row's key is put together from the bytes of its masks. Of many taps, 32 make the key.
  const int bits = std::min<int64_t>(taps_, 32);
  std::vector<std::array<uint32_t, 256>> keys(ceil_div(taps_, 8));
  for (int rank = 0; rank < bits; ++rank) {
    const int64_t tap = by_rarity[rank * taps_ / bits];
    const uint32_t term = gray_rank(uint32_t{1} << (bits - 1 - rank));  // the rank is linear
    for (int byte = 0; byte < 256; ++byte) keys[tap / 8][byte] ^= byte >> tap % 8 & 1 ? term : 0;
  }
  if (rows_ == 0) return;
  const int64_t run = ceil_div(rows_, ceil_div(rows_, kMostSorted) * kTile) * kTile;
  parallel_ranges(rows_, run, [&](int64_t begin, int64_t end) {
    const int64_t count = end - begin, padded = ceil_div(count, kTile) * kTile;
    uint64_t* items = reinterpret_cast<uint64_t*>(scratch(4 * count));
    std::iota(items, items + count, begin);
    for (size_t byte = 0; byte < keys.size(); ++byte) {
      const uint32_t* own = word(byte / 4) + begin;
      for (int64_t i = 0; i < count; ++i)
        items[i] ^= uint64_t(keys[byte][own[i] >> byte % 4 * 8 & 255]) << 32;
    }
    const uint64_t* sorted = radix_sort(items, items + count, count, bits);
    for (int64_t i = 0; i < count; ++i) order[begin + i] = int32_t(sorted[i]);
    std::fill(order + end, order + begin + padded, -1);
    for (int64_t w = 0; w < words(); ++w)
      for (int64_t first = begin; first < begin + padded; first += kFragment) {
        uint32_t any = 0;
        for (int64_t i = first; i < std::min(first + kFragment, end); ++i) any |= word(w)[order[i]];
        masks[first / kFragment * words() + w] = any;
      }
  });
}

void TapMasks::list_pairs(int32_t* rows) const {
  const int64_t blocks = ceil_div(rows_, kBlock);
  parallel_ranges(rows_, kBlock, [&](int64_t begin, int64_t end) {
    for (int64_t w = 0; w < words(); ++w) {
      const int64_t taps = std::min<int64_t>(taps_ - 32 * w, 32);
      int32_t* next[32];
      for (int64_t bit = 0; bit < taps; ++bit)
        next[bit] = rows + block_starts_[(32 * w + bit) * blocks + begin / kBlock];
      for (int64_t row = begin; row < end; ++row)
        for (uint32_t mask = word(w)[row]; mask; mask &= mask - 1)
          *next[std::countr_zero(mask)]++ = int32_t(row);
    }
  });
}

}  // namespace lattice
