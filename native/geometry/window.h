// A window links coarse site c, by tap j, to fine site c * stride + start + j * dilation.
// Here are the coordinate sets that it leads to and the tables that it gives.
#pragma once

#include <limits>
#include <string>

#include "geometry/index.h"
#include "runtime/pool.h"

namespace lattice {

using Triple = std::array<int64_t, 3>;

struct Window {
  Triple size, stride, start, dilation;

  int64_t taps() const { return size[0] * size[1] * size[2]; }
  Triple position(int64_t tap) const {
    return {tap / (size[1] * size[2]), tap / size[2] % size[1], tap % size[2]};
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

template <class T>
Index<T> index_rows(const Coord<T>* coords, int64_t count, int32_t* rows) {
  return Index<T>(count, count, rows, [=](int64_t i, Coord<T>& c) { return c = coords[i], true; });
}

// The distinct floor(c / stride).
template <class T>
Index<T> index_parents(const Coord<T>* coords, int64_t count, Triple stride, int32_t* rows) {
  return Index<T>(count, count, rows, [=](int64_t i, Coord<T>& c) {
    c[0] = coords[i][0];
    for (int axis = 0; axis < 3; ++axis)
      c[axis + 1] = T(floor_div(coords[i][axis + 1], stride[axis]));
    return true;
  });
}

// Every site that the window links to one of `coords`, row by row and then tap by tap.
template <class T>
Index<T> index_reach(const Coord<T>* coords, int64_t count, const Window& w, bool to_fine) {
  std::vector<Triple> offsets(w.taps());
  for (int64_t tap = 0; tap < w.taps(); ++tap)
    for (int axis = 0; axis < 3; ++axis) offsets[tap][axis] = w.offset(axis, w.position(tap)[axis]);
  const int64_t expected = count * (to_fine ? std::min<int64_t>(w.taps(), 8) : 1);
  int64_t row = 0, tap = 0;
  return Index<T>(count * w.taps(), expected, nullptr, [&](int64_t, Coord<T>& c) {
    const Coord<T>& from = coords[row];
    const Triple& offset = offsets[tap];
    if (++tap == int64_t(offsets.size())) tap = 0, ++row;
    c[0] = from[0];
    if (to_fine) {
      for (int axis = 0; axis < 3; ++axis)
        c[axis + 1] = checked_site<T>(from[axis + 1], w.stride[axis], offset[axis]);
      return true;
    }
    Triple coarse;
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t scaled = checked_site<int64_t>(from[axis + 1], 1, -offset[axis]);
      coarse[axis] = floor_div(scaled, w.stride[axis]);
      if (uint64_t(coarse[axis]) * w.stride[axis] != uint64_t(scaled)) return false;
    }
    for (int axis = 0; axis < 3; ++axis) c[axis + 1] = checked_site<T>(coarse[axis], 1, 0);
    return true;
  });
}

template <class T, class U>
void lookup(const Index<T>& index, const Coord<U>* queries, int64_t count, int32_t* rows) {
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
  template <class T>
  explicit Filter(const Index<T>& index)
      : words_(std::bit_ceil(uint64_t(index.size() / 5 + 1))),
        shift_(58 - std::countr_zero(words_.size())) {
    for (int64_t row = 0; row < index.size(); ++row) {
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
template <class T, class U>
void neighbour_table(const Index<T>& fine, const Coord<U>* coarse, int64_t count, const Window& w,
                     bool symmetric, int32_t* table) {
  constexpr int64_t kBlock = 256;
  const int64_t taps = w.taps(), probed = symmetric ? taps / 2 : taps;
  const Filter filter(fine);
  parallel_ranges((taps - probed) * count, 1 << 16, [&](int64_t begin, int64_t end) {
    std::fill(table + probed * count + begin, table + probed * count + end, -1);
  });
  parallel_ranges(count, 8 * kBlock, [&](int64_t begin, int64_t end) {
    const Triple first_term{0, w.size[0], w.size[0] + w.size[1]};
    std::vector<std::array<uint64_t, kBlock>> terms(first_term[2] + w.size[2]);
    Coord<int64_t> corners[kBlock];
    uint64_t hashes[kBlock];
    uint16_t candidates[kBlock];
    for (int64_t first = begin; first < end; first += kBlock) {
      const int64_t n = std::min(kBlock, end - first);
      for (int64_t i = 0; i < n; ++i) {
        corners[i][0] = coarse[first + i][0];
        for (int axis = 0; axis < 3; ++axis) {
          const int64_t c = coarse[first + i][axis + 1];
          if constexpr (sizeof(U) == 4) {
            corners[i][axis + 1] = c * w.stride[axis] + w.start[axis];
          } else {
            corners[i][axis + 1] = checked_site<int64_t>(c, w.stride[axis], w.start[axis]);
            checked_site<int64_t>(c, w.stride[axis], w.offset(axis, w.size[axis] - 1));
          }
        }
      }
      for (int axis = 0; axis < 3; ++axis)
        for (int64_t j = 0; j < w.size[axis]; ++j)
          for (int64_t i = 0; i < n; ++i)
            terms[first_term[axis] + j][i] =
                axis_hash(axis + 1, corners[i][axis + 1] + j * w.dilation[axis]) +
                (axis == 0 ? axis_hash(0, corners[i][0]) : 0);
      for (int64_t tap = 0; tap < probed; ++tap) {
        const Triple j = w.position(tap);
        const auto &x = terms[j[0]], &y = terms[first_term[1] + j[1]],
                   &z = terms[first_term[2] + j[2]];
        int64_t found = 0;
        for (int64_t i = 0; i < n; ++i) {
          candidates[found] = i;
          found += filter.may_hold(hashes[i] = finish_hash(x[i] + y[i] + z[i]));
        }
        for (int64_t k = 0; k < found; ++k) fine.prefetch(hashes[candidates[k]]);
        int32_t *out = table + tap * count + first, *opposite = table + (taps - 1 - tap) * count;
        std::fill_n(out, n, -1);
        const Triple step{j[0] * w.dilation[0], j[1] * w.dilation[1], j[2] * w.dilation[2]};
        for (int64_t k = 0; k < found; ++k) {
          const int64_t i = candidates[k];
          const Coord<int64_t>& c = corners[i];
          const Coord<int64_t> site{c[0], c[1] + step[0], c[2] + step[1], c[3] + step[2]};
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
