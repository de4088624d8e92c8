// What the weight gradient's kernels share. A part is a run of one tap's pairs, whose sum of
// grad^T x goes to out[output][part][input]. A block's rows are outputs, and its columns inputs.

struct Pair {
  int row, source;
};

// Past the end of the part, both rows are missing.
inline Pair pair_at(const device int* pair_rows, const device int* tap_sources, long pair,
                    int end) {
  const int row = pair < end ? pair_rows[pair] : -1;
  return Pair{row, row >= 0 ? tap_sources[row] : -1};
}

// A lane's outputs are neighbours, one from each row fragment, so one load gives it all of them.
template <typename Operand>
inline void load_gradients(thread float* left, Operand gradients, int pair, int first,
                           Place place) {
  float values[ROW_FRAGMENTS];
  load_operand<ROW_FRAGMENTS>(values, gradients, pair, first + ROW_FRAGMENTS * place.row);
  UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r) left[2 * r] = values[r];
}

// `out` points at the part's line of the group's first output, and lines are `pitch` apart.
inline void store_block(device float* out, const thread float* sums, long pitch, int first_output,
                        int outputs, int first_input, int inputs, Place place) {
  UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r) {
    const int output = first_output + ROW_FRAGMENTS * place.row + r;
    if (output >= outputs) continue;
    UNROLL for (int slot = 0; slot < SLOTS; slot += 4) {
      const int column = first_input + column_of(slot, place);
      if (slot + 4 <= SLOTS)
        store_run<4>(out + output * pitch, column, inputs, sums + r * SLOTS + slot);
      else
        store_run<2>(out + output * pitch, column, inputs, sums + r * SLOTS + slot);
    }
  }
}
