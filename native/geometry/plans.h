// How a neighbour table's work is divided among a GPU's threads.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/memory.h"

namespace lattice {

// Which taps each output row has, one bit for each. Both plans are made from these.
class TapMasks {
 public:
  static constexpr int64_t kFragment = 8;  // rows that are multiplied together
  static constexpr int64_t kTile = 128;    // the plan is padded to a multiple of these rows

  TapMasks(const int32_t* table, int64_t taps, int64_t rows);

  int64_t words() const { return (taps_ + 31) / 32; }
  int64_t padded_rows() const { return (rows_ + kTile - 1) / kTile * kTile; }

  // Where each tap's pairs start among all pairs, and then their number.
  const std::vector<int64_t>& tap_starts() const { return tap_starts_; }

  // order[padded rows] puts rows with similar taps side by side, and is -1 past the last.
  // masks[fragment][word] has the taps of any of the fragment's rows.
  void sort_rows(int32_t* order, uint32_t* masks) const;

  // The output row of each pair, by tap and then in rising order.
  void list_pairs(int32_t* rows) const;

 private:
  const uint32_t* word(int64_t index) const { return masks_.as<uint32_t>() + index * rows_; }

  int64_t taps_, rows_;
  Buffer masks_;                       // [word][row]
  std::vector<int64_t> block_starts_;  // [tap][block of rows], among all pairs
  std::vector<int64_t> tap_starts_;
};

}  // namespace lattice
