#include "geometry/octree.h"

#include "check/check.h"
#include "geometry/tables.h"

using namespace lattice;

namespace {

template <size_t N>
Window<N> window_of(int size, int stride, int start) {
  Window<N> window;
  window.size.fill(size), window.stride.fill(stride), window.start.fill(start);
  window.dilation.fill(1);
  return window;
}

template <class T, size_t N>
std::vector<int32_t> hashed(const Index<T, N>& fine, const Index<T, N>& coarse,
                            const Window<N>& window) {
  std::vector<int32_t> table(window.taps() * coarse.size());
  neighbour_table(fine, coarse.coords(), coarse.size(), window, false, table.data());
  return table;
}

template <class T, size_t N>
void check_against_hashing(int count, T corner, int side) {
  std::vector<Coord<T, N>> drawn(count);
  for (Coord<T, N>& c : drawn) {
    c[0] = draw(0, 1);
    for (size_t axis = 1; axis < N; ++axis)
      c[axis] = axis % 2 ? corner - draw(0, side) : draw(0, side) - corner;
  }
  const Index<T, N> fine = index_rows(drawn.data(), count, nullptr);
  Halving lower, upper, of_drawn;
  const Index<T, N> middle = halve(fine.coords(), fine.size(), lower);
  const Index<T, N> top = halve(middle.coords(), middle.size(), upper);
  halve(drawn.data(), count, of_drawn);
  CHECK(!lower.has_repeats && of_drawn.has_repeats == (fine.size() < count));
  CHECK(parent_share(fine.coords(), fine.size()) <= 1);

  const Halving* halvings[] = {&lower, &upper};
  const std::vector<int32_t> above = hashed(top, top, window_of<N>(3, 1, -1));
  for (const int size : {3, 4}) {
    const Window<N> window = window_of<N>(size, 1, -1);
    std::vector<int> offsets;
    for (int64_t tap = 0; tap < window.taps(); ++tap)
      for (const int64_t place : window.position(tap)) offsets.push_back(place - 1);
    std::vector<int32_t> table(window.taps() * fine.size());
    refined_table(halvings, above.data(), offsets, table.data());
    CHECK(table == hashed(fine, fine, window));
  }

  const int corners = 1 << (N - 1);
  std::vector<int32_t> down(corners * middle.size()), up(corners * fine.size()), inverse(up);
  children_table(lower, down.data());
  parents_table(lower, up.data());
  invert_table(down.data(), corners, middle.size(), fine.size(), inverse.data());
  CHECK(down == hashed(fine, middle, window_of<N>(2, 2, 0)) && up == inverse);
}

}  // namespace

void check_octree() {
  for (const int count : {0, 1, 9000}) check_against_hashing<int32_t, 4>(count, 9, 24);
  check_against_hashing<int32_t, 2>(500, INT32_MAX, 600);
  check_against_hashing<int64_t, 3>(500, INT64_MAX - 4, 30);
  check_against_hashing<int32_t, 5>(300, 2, 5);
}
