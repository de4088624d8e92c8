// Builds an index on all threads, with the rows that insertion in order would give.
//
// The slots are cut into parts that fit the cache. Each span of keys is sorted by part, and each
// part then takes its keys in their order, so no two threads write one slot. Until the end, a slot
// holds a key's place in the input instead of its row.
#pragma once

#include <numeric>

#include "geometry/index.h"
#include "runtime/pool.h"

namespace lattice {

template <class T, size_t N>
class BulkIndexer {
 public:
  BulkIndexer(const Coord<T, N>* keys, int64_t count, int32_t* rows)
      : keys_(keys),
        count_(count),
        spans_((count + kSpan - 1) / kSpan),
        rows_(rows),
        index_(count),
        parts_(std::min<int64_t>(kMostParts, index_.slots_.size() / kSpan)),
        part_bits_(std::countr_zero(index_.slots_.size() / parts_)),
        entries_(count),
        starts_(spans_),
        spilled_(parts_),
        before_(spans_ + 1) {}

  Index<T, N> build() && {
    parallel_ranges(count_, kSpan, [&](int64_t begin, int64_t end) { sort_span(begin, end); });
    parallel_tasks(parts_, [&](int64_t part) { fill_part(part); });
    const uint64_t slots = index_.slots_.size();
    for (const auto& own : spilled_)
      for (Entry* entry : own)
        if (!settle(*entry, entry->at, slots)) settle(*entry, 0, slots);
    parallel_ranges(count_, kSpan, [&](int64_t begin, int64_t end) { unsort_span(begin, end); });
    std::partial_sum(before_.begin(), before_.end(), before_.begin());
    index_.coords_.resize(before_.back());
    if (index_.size() < count_)
      drop_repeats();
    else
      parallel_ranges(count_, 4 * kSpan, [&](int64_t begin, int64_t end) {
        std::copy(keys_ + begin, keys_ + end, &index_.coords_[begin]);
      });
    return std::move(index_);
  }

 private:
  static constexpr int64_t kSpan = 4096;
  static constexpr int kMostParts = 64;
  using Starts = std::array<uint16_t, kMostParts + 1>;

  struct Entry {
    uint32_t at;  // the slot where the search starts; once settled, where the key first stands
    uint32_t slot;
  };

  void sort_span(int64_t begin, int64_t end) {
    const int shift = index_.shift_, part_bits = part_bits_;
    const uint32_t mask = index_.row_mask_;
    Entry own[kSpan], *const sorted = &entries_[begin];
    Starts next{};
    for (int64_t i = begin; i < end; ++i) {
      const uint64_t hash = hash_of(keys_[i]);
      own[i - begin] = {uint32_t(hash >> shift), (uint32_t(hash) & ~mask) | uint32_t(i + 1)};
      ++next[(hash >> shift >> part_bits) + 1];
    }
    std::partial_sum(next.begin(), next.end(), next.begin());
    starts_[begin / kSpan] = next;
    for (int64_t i = 0; i < end - begin; ++i) sorted[next[own[i].at >> part_bits]++] = own[i];
  }

  // A search that runs over the part's end waits until all parts are done.
  void fill_part(int64_t part) {
    const uint64_t stop = (part + 1) << part_bits_;
    std::fill(index_.slots_.begin() + (part << part_bits_), index_.slots_.begin() + stop, 0);
    for (int64_t span = 0; span < spans_; ++span) {
      if (span % 256 == 255) check_interrupt();
      Entry* const own = &entries_[span * kSpan];
      if (span + 1 < spans_)
        for (int i = starts_[span + 1][part]; i < starts_[span + 1][part + 1]; i += 8)
          __builtin_prefetch(own + kSpan + i);
      for (int i = starts_[span][part], last = starts_[span][part + 1]; i < last; ++i)
        if (!settle(own[i], own[i].at, stop)) spilled_[part].push_back(own + i);
    }
  }

  // Returns false if the search reaches `stop`.
  bool settle(Entry& entry, uint64_t at, uint64_t stop) {
    const uint32_t mask = index_.row_mask_, own = entry.slot;
    for (uint32_t* const slots = index_.slots_.data(); at < stop; ++at) {
      const uint32_t slot = slots[at];
      if (slot == 0) return slots[at] = own, entry.at = (own & mask) - 1, true;
      if ((slot ^ own) <= mask && same(keys_[(slot & mask) - 1], keys_[(own & mask) - 1]))
        return entry.at = (slot & mask) - 1, true;
    }
    return false;
  }

  void unsort_span(int64_t begin, int64_t end) {
    const uint32_t mask = index_.row_mask_;
    int64_t fresh = 0;
    for (int64_t i = begin; i < end; ++i) {
      const uint32_t place = (entries_[i].slot & mask) - 1, first = entries_[i].at;
      rows_[place] = first, fresh += first == place;
    }
    before_[begin / kSpan + 1] = fresh;
  }

  // Turns the places in the slots and in `rows_` into rows.
  void drop_repeats() {
    Uncleared<uint32_t> numbers(count_ + 1);  // by place; both count from 1, as in a slot
    uint32_t *const number = numbers.data(), *const slots = index_.slots_.data();
    int32_t* const rows = rows_;
    number[0] = 0;
    parallel_ranges(count_, kSpan, [&](int64_t begin, int64_t end) {
      int32_t fresh[kSpan];
      const int64_t first = before_[begin / kSpan];
      int64_t found = 0;
      for (int64_t i = begin; i < end; ++i) {
        fresh[found] = i, found += rows[i] == i;
        number[i + 1] = first + found;
      }
      for (int64_t i = 0; i < found; ++i) index_.coords_[first + i] = keys_[fresh[i]];
    });
    parallel_ranges(count_, 4 * kSpan, [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) rows[i] = number[rows[i] + 1] - 1;
    });
    parallel_ranges(index_.slots_.size(), 8 * kSpan, [&](int64_t begin, int64_t end) {
      const uint32_t mask = index_.row_mask_;
      for (int64_t at = begin; at < end; ++at)
        slots[at] = (slots[at] & ~mask) | number[slots[at] & mask];
    });
  }

  const Coord<T, N>* const keys_;
  const int64_t count_, spans_;
  int32_t* const rows_;
  Index<T, N> index_;
  const int64_t parts_;
  const int part_bits_;
  Uncleared<Entry> entries_;
  std::vector<Starts> starts_;  // of each part, in each span
  std::vector<std::vector<Entry*>> spilled_;
  std::vector<int64_t> before_;  // the distinct keys before each span
};

// With many repeated keys, the passes come to nearly twice the work of insertion in order.
inline bool worth_bulk(int64_t count, bool repeats) {
  return count >= 8192 && count <= kMaxRows && thread_count() > (repeats ? 2 : 1);
}

// The index of `keys`. rows[i], if asked for, receives the row of key i.
template <class T, size_t N>
Index<T, N> index_rows(const Coord<T, N>* keys, int64_t count, int32_t* rows) {
  if (rows && worth_bulk(count, false)) return BulkIndexer<T, N>(keys, count, rows).build();
  return Index<T, N>(count, count, rows,
                     [=](int64_t i, Coord<T, N>& c) { return c = keys[i], true; });
}

// The same for keys that repeat, and are yet to be made. produce(begin, end, out) makes some.
template <class T, size_t N, class F>
Index<T, N> index_produced(int64_t count, int32_t* rows, F produce) {
  if (rows && worth_bulk(count, true)) {
    Uncleared<Coord<T, N>> keys(count);
    parallel_ranges(count, 8192,
                    [&](int64_t begin, int64_t end) { produce(begin, end, &keys[begin]); });
    return BulkIndexer<T, N>(keys.data(), count, rows).build();
  }
  constexpr int64_t kAtOnce = 256;
  Coord<T, N> made[kAtOnce];
  return Index<T, N>(count, count, rows, [&](int64_t i, Coord<T, N>& c) {
    if (i % kAtOnce == 0) produce(i, std::min(i + kAtOnce, count), made);
    return c = made[i % kAtOnce], true;
  });
}

}  // namespace lattice
