// What the convolution kernels share: one tap's weights as an operand, and the way out.
// Constants: TRANSPOSED, for the input gradient; BITS, which is 0 unless the weight is packed.

// A bit of the size `steps`: the table is read as its own inverse, so the taps run backwards.
constant constexpr int MIRRORED = 16;

// A weight is [group][line][tap][element]. Its lines are the outputs of the forward pass, so the
// input gradient reads the same array, with the lines as its depth.
template <typename E>
struct Filters {
  const device E* data;
  int lines, taps, length;
};

template <typename E>
inline Filters<E> filters_of(const device E* weight, int group, int tap, int taps, int inputs,
                             int outputs) {
  const int lines = TRANSPOSED ? inputs : outputs, length = TRANSPOSED ? outputs : inputs;
  return Filters<E>{weight + at(group * lines, taps, tap) * length, lines, taps, length};
}

template <typename E>
inline Line<E> filter_line(Filters<E> filters, int line) {
  const bool exists = line < filters.lines;
  return Line<E>{filters.data + at(exists ? line : 0, filters.taps, 0) * filters.length,
                 exists ? filters.length : 0};
}

template <int N, typename E>
inline void load_operand(thread float* to, Filters<E> filters, int line, int first) {
  load_run<N>(to, filter_line(filters, line), first);
}

#if BITS
// Codes are [tap][word][output], and their scales and biases [tap][run of inputs][output].
struct PackedFilters {
  const device uint* words;
  const device float* scales;
  const device float* biases;
  int lines, pitch, length, run;
};

inline PackedFilters packed_filters_of(const device uint* words, const device float* scales,
                                       const device float* biases, int run, int group, int groups,
                                       int tap, int inputs, int outputs) {
  const int runs = (inputs + run - 1) / run, pitch = groups * outputs;
  const long first_word = at(tap, runs * run / (32 / BITS), 0) * pitch + group * outputs;
  const long first_run = at(tap, runs, 0) * pitch + group * outputs;
  return PackedFilters{
      words + first_word, scales + first_run, biases + first_run, outputs, pitch, inputs, run};
}

// At most four codes, from a multiple of N on, so they share a word and a scale.
template <int N>
inline void load_operand(thread float* to, PackedFilters filters, int line, int first) {
  uint word = 0;
  float scale = 0.0f, bias = 0.0f;
  if (line < filters.lines && first < filters.length) {
    word =
        filters.words[at(first / (32 / BITS), filters.pitch, line)] >> first % (32 / BITS) * BITS;
    scale = filters.scales[at(first / filters.run, filters.pitch, line)];
    bias = filters.biases[at(first / filters.run, filters.pitch, line)];
  }
  UNROLL for (int j = 0; j < N; ++j) to[j] =
      float(word >> j * BITS & ((1u << BITS) - 1)) * scale + bias;
}
#endif

// Bit r says whether row fragment r has the tap with this bit of the masks.
inline uint wanted_fragments(const thread uint* masks, uint bit) {
  uint wanted = 0;
  UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r) wanted |= (masks[r] >> bit & 1) << r;
  return wanted;
}

template <int N, typename E>
inline void finish_columns(device E* out, thread float* sums, Epilogue<E> epilogue,
                           const thread int* rows, int columns, int first, int end) {
  const Folded<N> folded = folded_run<N>(epilogue, first, end);
  UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r) {
    if (rows[r] < 0) continue;
    finish_run<N>(out, sums + r * SLOTS, epilogue, folded, rows[r], columns, first, end);
  }
}

// Finishes and stores a lane's sums, for a block that starts at column `first`. Each column's norm
// is folded once, for all rows. `listed` is the block's row of the lane's own number.
template <typename E>
inline void finish_block(device E* out, thread float* sums, Epilogue<E> epilogue, int listed,
                         int columns, int first, int end, Place place) {
  int rows[ROW_FRAGMENTS];
  UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r) rows[r] =
      simd_shuffle(listed, ushort(8 * r + place.row));
  UNROLL for (int slot = 0; slot < SLOTS; slot += 4) {
    const int column = first + column_of(slot, place);
    if (slot + 4 <= SLOTS)
      finish_columns<4>(out, sums + slot, epilogue, rows, columns, column, end);
    else
      finish_columns<2>(out, sums + slot, epilogue, rows, columns, column, end);
  }
}

// 8 * STEPS of the depth, with the features loaded straight from their rows.
template <int STEPS, typename E, typename Operand>
inline void multiply_rows(thread float* sums, const thread Line<E>* features, uint wanted,
                          Operand filters, int depth, int first, int end, Place place) {
  float left[ROW_FRAGMENTS * 2 * STEPS];
  UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r)
      load_run<2 * STEPS>(left + 2 * r * STEPS, features[r], depth + STEPS * place.column);
  multiply_block<STEPS, TRANSPOSED != 0>(sums, left, wanted, filters, depth, first, end, place);
}
