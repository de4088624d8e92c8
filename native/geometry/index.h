// The hash index of a coordinate set.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <stdexcept>
#include <vector>

#include "runtime/interrupt.h"

namespace lattice {

template <class T, size_t N = 4>
using Coord = std::array<T, N>;  // the batch, then one to four spatial axes

constexpr int64_t kMaxRows = int64_t{1} << 30;

template <class T>
struct LeaveUncleared : std::allocator<T> {
  template <class U>
  void construct(U* at) {
    ::new (at) U;
  }
};

// A vector that does not zero what it grows by, so that the threads that fill it touch it first.
template <class T>
using Uncleared = std::vector<T, LeaveUncleared<T>>;

// Both halves of the product, so that high input bits reach low output bits too: coordinates that
// are multiples of a large power of two spread like any others.
inline uint64_t fold(uint64_t a, uint64_t b) {
  const unsigned __int128 product = static_cast<unsigned __int128>(a) * b;
  return uint64_t(product) ^ uint64_t(product >> 64);
}

// A hash is a finished sum of one term per axis, so a window needs kx + ky + kz terms for its taps.
inline uint64_t axis_hash(int axis, int64_t value) {
  constexpr uint64_t kOdd[5] = {0x9e3779b97f4a7c15, 0xc2b2ae3d27d4eb4f, 0xd6e8feb86659fd93,
                                0xa0761d6478bd642f, 0x8ebc6af09c88c6e3};
  return fold(value, kOdd[axis]);
}

inline uint64_t finish_hash(uint64_t sum) { return fold(sum, 0xe7037ed1a0b428db); }

template <class T, size_t N>
uint64_t hash_of(const Coord<T, N>& c) {
  uint64_t sum = 0;
  for (size_t axis = 0; axis < N; ++axis) sum += axis_hash(axis, c[axis]);
  return finish_hash(sum);
}

template <class A, class B, size_t N>
bool same(const Coord<A, N>& a, const Coord<B, N>& b) {
  decltype(a[0] ^ b[0]) difference = 0;
  for (size_t axis = 0; axis < N; ++axis) difference |= a[axis] ^ b[axis];
  return difference == 0;
}

// Distinct coordinates in first-seen order, found by open addressing. A slot holds row + 1 in its
// low bits and part of the hash in the rest, so most wrong rows are passed without being read.
template <class T, size_t N = 4>
class Index {
 public:
  // produce(i, coord) is called for i = 0 .. count-1 in order and returns whether there is one.
  // rows[i], if asked for, receives its row or -1. About `expected` of them are distinct, and
  // more than `most` is a length_error.
  template <class F>
  Index(int64_t count, int64_t expected, int32_t* rows, F produce, int64_t most = kMaxRows)
      : row_mask_(std::bit_ceil(uint64_t(std::min(count, kMaxRows)) + 1) - 1) {
    constexpr int64_t kBlock = 128;  // hashed and prefetched ahead of insertion
    coords_.reserve(std::min(expected, kMaxRows));
    resize(expected);
    Coord<T, N> block[kBlock];
    uint64_t hashes[kBlock];
    bool exists[kBlock];
    for (int64_t first = 0; first < count; first += kBlock) {
      const int64_t n = std::min(kBlock, count - first);
      if (first % kInterruptStep == 0) check_interrupt();
      if (size() > most || size() + n > kMaxRows)
        throw std::length_error("a coordinate set holds at most 2^30 rows");
      if (2 * (size() + n) > int64_t(slots_.size())) resize(2 * (size() + n));
      for (int64_t i = 0; i < n; ++i)
        if ((exists[i] = produce(first + i, block[i]))) prefetch(hashes[i] = hash_of(block[i]));
      for (int64_t i = 0; i < n; ++i) {
        const int32_t row = exists[i] ? insert(block[i], hashes[i]) : -1;
        if (rows) rows[first + i] = row;
      }
    }
  }

  int64_t size() const { return coords_.size(); }
  const Coord<T, N>* coords() const { return coords_.data(); }
  void prefetch(uint64_t hash) const { __builtin_prefetch(&slots_[hash >> shift_]); }

  template <class U>
  int32_t find(const Coord<U, N>& c, uint64_t hash) const {
    return int32_t(slots_[probe(c, hash)] & row_mask_) - 1;
  }

 private:
  template <class, size_t>
  friend class BulkIndexer;

  explicit Index(int64_t count)
      : slots_(std::bit_ceil(uint64_t(2 * count))),
        row_mask_(std::bit_ceil(uint64_t(count) + 1) - 1),
        shift_(64 - std::countr_zero(slots_.size())) {}

  // The slot that holds c, or the empty one where it belongs.
  template <class U>
  uint64_t probe(const Coord<U, N>& c, uint64_t hash) const {
    for (uint64_t at = hash >> shift_;; at = (at + 1) & (slots_.size() - 1)) {
      const uint32_t slot = slots_[at];
      if (slot == 0) return at;
      if ((slot ^ uint32_t(hash)) <= row_mask_ && same(coords_[(slot & row_mask_) - 1], c))
        return at;
    }
  }

  int32_t insert(const Coord<T, N>& c, uint64_t hash) {
    uint32_t& slot = slots_[probe(c, hash)];
    if (slot == 0) {
      coords_.push_back(c);
      slot = (uint32_t(hash) & ~row_mask_) | uint32_t(size());
    }
    return int32_t(slot & row_mask_) - 1;
  }

  void resize(int64_t rows) {
    slots_.assign(std::bit_ceil(uint64_t(2 * std::clamp<int64_t>(rows, 128, kMaxRows))), 0);
    shift_ = 64 - std::countr_zero(slots_.size());
    for (int64_t row = 0; row < size(); ++row) {
      if (row % kInterruptStep == 0) check_interrupt();
      const uint64_t hash = hash_of(coords_[row]);
      slots_[probe(coords_[row], hash)] = (uint32_t(hash) & ~row_mask_) | uint32_t(row + 1);
    }
  }

  Uncleared<Coord<T, N>> coords_;
  Uncleared<uint32_t> slots_;
  uint32_t row_mask_;
  int shift_ = 0;
};

}  // namespace lattice
