// Prepended to every kernel. A kernel file is a function body: MLX writes the signature from the
// buffers named in its first comment, and the sizes named there arrive as `const int` locals.
// A size that is also among its constants, in capitals, is known to the compiler.
// Its constants arrive as macros, and the headers that it includes are moved in front of it.
// Every buffer is padded to eight elements, so all of them live in the device address space.

// An array stays in registers only if every loop over it is unrolled.
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")

// With the constant WHOLE, no run of elements straddles the end of its line.
#ifndef WHOLE
#define WHOLE 0
#endif

inline bool present(int row, int rows) { return uint(row) < uint(rows); }

// Offsets are 64-bit: a matrix may hold more than 2^31 elements.
inline long at(int row, int columns, int column) { return long(row) * columns + column; }

// A missing row is never read, so no NaN can leak from it.
template <typename E>
inline float element(const device E* x, int row, int rows, int column, int columns, float fill) {
  return present(row, rows) && column < columns ? float(x[at(row, columns, column)]) : fill;
}

// Packed vectors, because MLX aligns a buffer only like its elements.
template <typename E>
struct PackedOf;
template <>
struct PackedOf<float> {
  typedef packed_float2 Two;
  typedef packed_float4 Four;
};
template <>
struct PackedOf<half> {
  typedef packed_half2 Two;
  typedef packed_half4 Four;
};
template <>
struct PackedOf<bfloat16_t> {
  typedef packed_bfloat2 Two;
  typedef packed_bfloat4 Four;
};

// Consecutive elements of a matrix. That of a missing row has none.
template <typename E>
struct Line {
  const device E* data;
  int length;
};

template <typename E>
inline Line<E> line_of(const device E* x, int row, int rows, int columns, int first, int length) {
  const bool exists = present(row, rows);
  return Line<E>{x + at(exists ? row : 0, columns, first), exists ? length : 0};
}

template <typename E>
inline Line<E> row_of(const device E* x, int row, int rows, int columns) {
  return line_of(x, row, rows, columns, 0, columns);
}

// N elements from `first` on, in as few loads as can be, and `fill` past the end of the line.
template <int N, typename D, typename E>
inline void load_run(thread D* to, Line<E> line, int first, float fill = 0.0f) {
  typedef typename PackedOf<E>::Two Two;
  typedef typename PackedOf<E>::Four Four;
  if (first + N > line.length) {
    UNROLL for (int j = 0; j < N; ++j) to[j] =
        !WHOLE && first + j < line.length ? D(line.data[first + j]) : D(fill);
    return;
  }
  const device E* from = line.data + first;
  UNROLL for (int j = 0; j + 4 <= N; j += 4) {
    const Four four = *(const device Four*)(from + j);
    UNROLL for (int i = 0; i < 4; ++i) to[j + i] = D(four[i]);
  }
  if (N % 4 >= 2) {
    const Two two = *(const device Two*)(from + N / 4 * 4);
    UNROLL for (int i = 0; i < 2; ++i) to[N / 4 * 4 + i] = D(two[i]);
  }
  if (N % 2 == 1) to[N - 1] = D(from[N - 1]);
}

// Two or four values into `line[first]` and on, as far as `length`.
template <int N, typename E>
inline void store_run(device E* line, int first, int length, const thread float* values) {
  typedef typename PackedOf<E>::Two Two;
  typedef typename PackedOf<E>::Four Four;
  if (first + N > length) {
    UNROLL for (int j = 0; j < N; ++j) if (!WHOLE && first + j < length) line[first + j] =
        E(values[j]);
  } else if (N == 4) {
    *(device Four*)(line + first) =
        Four(E(values[0]), E(values[1]), E(values[N - 2]), E(values[N - 1]));
  } else {
    *(device Two*)(line + first) = Two(E(values[0]), E(values[1]));
  }
}
