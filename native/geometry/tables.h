// One index table from another. Entries outside their range count as absent.
#pragma once

#include <cstdint>

namespace lattice {

// inverse[tap][table[tap][o]] = o, and -1 elsewhere. No tap may name a source twice.
void invert_table(const int32_t* table, int64_t taps, int64_t outputs, int64_t sources,
                  int32_t* inverse);

// Stable counting sort: offsets[groups + 1] first, then the positions of each group's keys.
void count_groups(const int32_t* keys, int64_t count, int64_t groups, int32_t* offsets);
void fill_groups(const int32_t* keys, int64_t count, int64_t groups, int32_t* offsets,
                 int32_t* order);

// A table's edges by output row and then tap: offsets[outputs + 1] first, then the edges.
void count_edges(const int32_t* table, int64_t taps, int64_t outputs, int32_t* offsets);
void fill_edges(const int32_t* table, int64_t taps, int64_t outputs, const int32_t* offsets,
                int32_t* sources, int32_t* edge_taps);

}  // namespace lattice
