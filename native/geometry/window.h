// A window links coarse site c, by tap j, to fine site c * stride + start + j * dilation.
// Here are the coordinate sets that it leads to and the tables that it gives.
#pragma once

#include <limits>
#include <string>

#include "geometry/bulk.h"
#include "runtime/pool.h"

namespace lattice {

constexpr int64_t kMaxTableEntries = int64_t{1} << 31;

// One number for each spatial axis of coordinates with N columns.
template <size_t N>
using Axes = std::array<int64_t, N - 1>;

template <size_t N = 4>
struct Window {
  Axes<N> size, stride, start, dilation;

  int64_t taps() const {
    int64_t product = 1;
    for (const int64_t extent : size) product *= extent;
    return product;
  }
  Axes<N> position(int64_t tap) const {
    Axes<N> j;
    for (size_t axis = N - 1; axis-- > 0; tap /= size[axis]) j[axis] = tap % size[axis];
    return j;
  }
  int64_t offset(int axis, int64_t j) const { return start[axis] + j * dilation[axis]; }
};

// c * scale + offset as a T, or an error: coordinates never wrap.
template <class T>
T checked_site(int64_t c, int64_t scale, int64_t offset) {
  const __int128 site = static_cast<__int128>(c) * scale + offset;
  if (site < std::numeric_limits<T>::min() || site > std::numeric_limits<T>::max())
    throw std::invalid_argument("coordinate " + std::to_string(c) + " leads outside the range of " +
                                (sizeof(T) == 4 ? "int32; use int64 coordinates" : "int64"));
  return T(site);
}

inline int64_t floor_div(int64_t value, int64_t divisor) {
  if ((divisor & (divisor - 1)) == 0) return value >> std::countr_zero(uint64_t(divisor));
  return value / divisor - (value % divisor < 0);
}

// The distinct floor(c / stride).
template <class T, size_t N>
Index<T, N> index_parents(const Coord<T, N>* coords, int64_t count, Axes<N> stride, int32_t* rows) {
  return index_produced<T, N>(count, rows, [=](int64_t begin, int64_t end, Coord<T, N>* out) {
    for (int64_t i = begin; i < end; ++i, ++out) {
      (*out)[0] = coords[i][0];
      for (size_t axis = 0; axis < N - 1; ++axis)
        (*out)[axis + 1] = T(floor_div(coords[i][axis + 1], stride[axis]));
    }
  });
}

// Every site that the window links to one of `coords`, row by row and then tap by tap. It stops as
// soon as there are more of them than the window's table could hold.
template <class T, size_t N>
Index<T, N> index_reach(const Coord<T, N>* coords, int64_t count, const Window<N>& w,
                        bool to_fine) {
  const int64_t taps = w.taps(), most = std::min(kMaxTableEntries / taps, kMaxRows);
  std::vector<Axes<N>> offsets(taps);
  for (int64_t tap = 0; tap < taps; ++tap)
    for (size_t axis = 0; axis < N - 1; ++axis)
      offsets[tap][axis] = w.offset(axis, w.position(tap)[axis]);
  const int64_t expected = std::min(count * (to_fine ? std::min<int64_t>(taps, 8) : 1), most);
  int64_t row = 0, tap = 0;
  const auto produce = [&](int64_t, Coord<T, N>& c) {
    const Coord<T, N>& from = coords[row];
    const Axes<N>& offset = offsets[tap];
    if (++tap == taps) tap = 0, ++row;
    c[0] = from[0];
    if (to_fine) {
      for (size_t axis = 0; axis < N - 1; ++axis)
        c[axis + 1] = checked_site<T>(from[axis + 1], w.stride[axis], offset[axis]);
      return true;
    }
    Axes<N> coarse;
    for (size_t axis = 0; axis < N - 1; ++axis) {
      const int64_t scaled = checked_site<int64_t>(from[axis + 1], 1, -offset[axis]);
      coarse[axis] = floor_div(scaled, w.stride[axis]);
      if (uint64_t(coarse[axis]) * w.stride[axis] != uint64_t(scaled)) return false;
    }
    for (size_t axis = 0; axis < N - 1; ++axis) c[axis + 1] = checked_site<T>(coarse[axis], 1, 0);
    return true;
  };
  try {
    return Index<T, N>(count * taps, expected, nullptr, produce, most);
  } catch (const std::length_error&) {
    throw std::length_error("more than " + std::to_string(most) + " rows times " +
                            std::to_string(taps) +
                            " taps is over the limit of 2^31 table entries; use a smaller kernel "
                            "or split the cloud");
  }
}

template <class T, class U, size_t N>
void lookup(const Index<T, N>& index, const Coord<U, N>* queries, int64_t count, int32_t* rows) {
  constexpr int64_t kBlock = 128;
  parallel_ranges(count, 32 * kBlock, [&](int64_t begin, int64_t end) {
    uint64_t hashes[kBlock];
    for (int64_t first = begin; first < end; first += kBlock) {
      const int64_t n = std::min(kBlock, end - first);
      for (int64_t i = 0; i < n; ++i) index.prefetch(hashes[i] = hash_of(queries[first + i]));
      for (int64_t i = 0; i < n; ++i) rows[first + i] = index.find(queries[first + i], hashes[i]);
    }
  });
}

// One bit per hash value. Most taps find nothing, and this says so from the cache, without a
// branch.
class Filter {
 public:
  template <class T, size_t N>
  explicit Filter(const Index<T, N>& index)
      : words_(std::bit_ceil(uint64_t(index.size() / 5 + 1))),
        shift_(58 - std::countr_zero(words_.size())) {
    for (int64_t row = 0; row < index.size(); ++row) {
      if (row % kInterruptStep == 0) check_interrupt();
      const uint64_t bit = hash_of(index.coords()[row]) >> shift_;
      words_[bit / 64] |= uint64_t{1} << bit % 64;
    }
  }

  bool may_hold(uint64_t hash) const {
    const uint64_t bit = hash >> shift_;
    return words_[bit / 64] >> bit % 64 & 1;
  }

 private:
  std::vector<uint64_t> words_;
  int shift_;
};

// table[tap][coarse row] = fine row or -1. A `symmetric` window (centred, on the index's own rows)
// probes half its taps: if b is a's neighbour by one tap, a is b's by the opposite one.
template <class T, class U, size_t N>
void neighbour_table(const Index<T, N>& fine, const Coord<U, N>* coarse, int64_t count,
                     const Window<N>& w, bool symmetric, int32_t* table) {
  constexpr int64_t kBlock = 256;
  constexpr int kAxes = N - 1;
  const int64_t taps = w.taps(), probed = symmetric ? taps / 2 : taps;
  const Filter filter(fine);
  parallel_ranges((taps - probed) * count, 1 << 16, [&](int64_t begin, int64_t end) {
    std::fill(table + probed * count + begin, table + probed * count + end, -1);
  });
  std::array<int64_t, N> first_term{};
  for (int axis = 0; axis < kAxes; ++axis) first_term[axis + 1] = first_term[axis] + w.size[axis];
  parallel_ranges(count, 8 * kBlock, [&](int64_t begin, int64_t end) {
    std::vector<std::array<uint64_t, kBlock>> terms(first_term[kAxes]);
    Coord<int64_t, N> corners[kBlock];
    uint64_t hashes[kBlock];
    uint16_t candidates[kBlock];
    for (int64_t first = begin; first < end; first += kBlock) {
      const int64_t n = std::min(kBlock, end - first);
      for (int64_t i = 0; i < n; ++i) {
        corners[i][0] = coarse[first + i][0];
        for (int axis = 0; axis < kAxes; ++axis) {
          const int64_t c = coarse[first + i][axis + 1];
          if constexpr (sizeof(U) == 4) {
            corners[i][axis + 1] = c * w.stride[axis] + w.start[axis];
          } else {
            corners[i][axis + 1] = checked_site<int64_t>(c, w.stride[axis], w.start[axis]);
            checked_site<int64_t>(c, w.stride[axis], w.offset(axis, w.size[axis] - 1));
          }
        }
      }
      for (int axis = 0; axis < kAxes; ++axis)
        for (int64_t j = 0; j < w.size[axis]; ++j)
          for (int64_t i = 0; i < n; ++i)
            terms[first_term[axis] + j][i] =
                axis_hash(axis + 1, corners[i][axis + 1] + j * w.dilation[axis]) +
                (axis == 0 ? axis_hash(0, corners[i][0]) : 0);
      for (int64_t tap = 0; tap < probed; ++tap) {
        Axes<N> step = w.position(tap);
        const uint64_t* own_terms[kAxes];
        for (int axis = 0; axis < kAxes; ++axis) {
          own_terms[axis] = terms[first_term[axis] + step[axis]].data();
          step[axis] *= w.dilation[axis];
        }
        int64_t found = 0;
        for (int64_t i = 0; i < n; ++i) {
          uint64_t sum = 0;
          for (const uint64_t* term : own_terms) sum += term[i];
          candidates[found] = i;
          found += filter.may_hold(hashes[i] = finish_hash(sum));
        }
        for (int64_t k = 0; k < found; ++k) fine.prefetch(hashes[candidates[k]]);
        int32_t *out = table + tap * count + first, *opposite = table + (taps - 1 - tap) * count;
        std::fill_n(out, n, -1);
        for (int64_t k = 0; k < found; ++k) {
          const int64_t i = candidates[k];
          Coord<int64_t, N> site = corners[i];
          for (int axis = 0; axis < kAxes; ++axis) site[axis + 1] += step[axis];
          out[i] = fine.find(site, hashes[i]);
          if (symmetric && out[i] >= 0) opposite[out[i]] = int32_t(first + i);
        }
      }
      if (symmetric)
        for (int64_t row = first; row < first + n; ++row)
          table[probed * count + row] = int32_t(row);
    }
  });
}

}  // namespace lattice
