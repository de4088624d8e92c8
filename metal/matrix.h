// A SIMD-group's block of a matrix product, in 8 x 8 fragments with float32 sums.
// Constants: ROW_FRAGMENTS and COLUMN_FRAGMENTS, the block's size.
//
// A lane holds two neighbouring elements of each fragment. Which real column or depth a fragment's
// position stands for is ours to choose, and is chosen so that a lane's share of several fragments
// is contiguous in memory. It therefore loads vectors straight into the fragments.

// A lane's sums for one row fragment, and for the block.
constant constexpr int SLOTS = 2 * COLUMN_FRAGMENTS;
constant constexpr int SUMS = ROW_FRAGMENTS * SLOTS;

// The lane's first element. Metal does not document this layout; MLX's GEMM relies on it too, and
// the first-use check confirms it.
struct Place {
  int row, column;
};

inline Place place_of(int lane) {
  return Place{lane / 16 * 4 + lane / 2 % 4, lane / 8 % 2 * 4 + lane % 2 * 2};
}

// Column fragments go in pairs, of which a lane has four neighbouring columns; of a last single
// one it has two. This is the first of them, for the slot that they start at.
inline int column_of(int slot, Place place) {
  return 4 * slot + (slot + 4 <= SLOTS ? 2 * place.column : place.column);
}

inline void multiply_add(thread float* sums, float2 left, float2 right) {
  simdgroup_float8x8 a, b, before, after;
  // Moved as one, the two sums keep their registers from one product to the next.
  thread packed_float2* pair = (thread packed_float2*)sums;
  reinterpret_cast<thread float2&>(a.thread_elements()) = left;
  reinterpret_cast<thread float2&>(b.thread_elements()) = right;
  reinterpret_cast<thread float2&>(before.thread_elements()) = float2(*pair);
  simdgroup_multiply_accumulate(after, a, b, before);
  *pair = packed_float2(reinterpret_cast<thread float2&>(after.thread_elements()));
}

// A right-hand operand is anything with a `load_operand`: N elements of one of its lines.
template <int N, typename E>
inline void load_operand(thread float* to, Line<E> own, int, int first) {
  load_run<N>(to, own, first);  // the lane has already picked its line
}

// A tile in threadgroup memory.
template <typename E>
struct Tile {
  const threadgroup E* data;
  int pitch;
};

template <int N, typename E>
inline void load_operand(thread float* to, Tile<E> tile, int line, int first) {
  UNROLL for (int j = 0; j < N; ++j) to[j] = float(tile.data[line * tile.pitch + first + j]);
}

// Copies eight elements into a tile, in their own type.
template <typename E>
inline void stage(threadgroup E* to, Line<E> line, int first) {
  typedef typename PackedOf<E>::Four Four;
  E values[8];
  load_run<8>(values, line, first);
  UNROLL for (int j = 0; j < 8; j += 4) * (threadgroup Four*)(to + j) =
      Four(values[j], values[j + 1], values[j + 2], values[j + 3]);
}

template <int STEPS, bool BY_DEPTH, int N, typename Operand>
inline void multiply_columns(thread float* sums, const thread float* left, uint wanted,
                             Operand operand, int depth, int column) {
  float right[N * STEPS];
  if (BY_DEPTH) {
    UNROLL for (int s = 0; s < STEPS; ++s)
        load_operand<N>(right + s * N, operand, depth + s, column);
  } else {
    UNROLL for (int j = 0; j < N; ++j)
        load_operand<STEPS>(right + j * STEPS, operand, column + j, depth);
  }
  const int by_step = BY_DEPTH ? N : 1, by_column = BY_DEPTH ? 1 : STEPS;
  UNROLL for (int r = 0; r < ROW_FRAGMENTS; ++r) {
    if ((wanted >> r & 1) == 0) continue;
    UNROLL for (int s = 0; s < STEPS; ++s) {
      const float2 a = float2{left[2 * r * STEPS + s], left[(2 * r + 1) * STEPS + s]};
      UNROLL for (int j = 0; j < N; j += 2) {
        const int i = s * by_step + j * by_column;
        multiply_add(sums + r * SLOTS + j, a, float2{right[i], right[i + by_column]});
      }
    }
  }
}

// Adds 8 * STEPS of the depth, from `depth` on, to the row fragments whose bit is `wanted`.
// For each of them, `left` holds the 2 * STEPS elements from depth + STEPS * place.column on.
// The operand's lines are columns, or with BY_DEPTH, depths. Columns from `end` on may be left out.
template <int STEPS, bool BY_DEPTH, typename Operand>
inline void multiply_block(thread float* sums, const thread float* left, uint wanted,
                           Operand operand, int depth, int first, int end, Place place) {
  depth += STEPS * place.row;
  UNROLL for (int slot = 0; slot < SLOTS; slot += 4) {
    const int column = first + column_of(slot, place);
    if (first + 4 * slot >= end) continue;
    if (slot + 4 <= SLOTS)
      multiply_columns<STEPS, BY_DEPTH, 4>(sums + slot, left, wanted, operand, depth, column);
    else
      multiply_columns<STEPS, BY_DEPTH, 2>(sums + slot, left, wanted, operand, depth, column);
  }
}

// Adds up, in a fixed order, the blocks of COUNT SIMD-groups. Share 0 ends with the total.
template <int COUNT>
inline void add_shares(thread float* sums, threadgroup float* others, int share, int lane) {
  if (share > 0) {
    UNROLL for (int i = 0; i < SUMS; ++i) others[((share - 1) * SUMS + i) * 32 + lane] = sums[i];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the shares are stored
  ROLLED for (int other = 0; share == 0 && other < COUNT - 1; ++other) {
    UNROLL for (int i = 0; i < SUMS; ++i) sums[i] += others[(other * SUMS + i) * 32 + lane];
  }
}
