// Runs one register tile a given number of times, for scripts/count-neon.sh.
#include <cstdlib>

#include "kernels/tile.h"

int main(int, char** arguments) {
  static float a[ROWS][128], b[128][VECTORS * 4], c[ROWS][VECTORS * 4];
  const float* left[ROWS];
  float* out[ROWS];
  for (int r = 0; r < ROWS; ++r) left[r] = a[r], out[r] = c[r];
  const int depth = atoi(arguments[1]);
  for (int times = atoi(arguments[2]); times; --times) {
    asm volatile("" : : "r"(left), "r"(b), "r"(out) : "memory");
    lattice::multiply_tile<ROWS, VECTORS>(left, 1, b[0], VECTORS * 4, depth, out, 0);
  }
}
