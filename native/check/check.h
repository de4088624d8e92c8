// Checks of the MLX-free core against plain loops. They run where Python's tests cannot: under
// qemu for NEON, under the sanitizers, and with another compiler and standard library.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <random>

#include "kernels/api.h"

#define CHECK(condition)                                                   \
  do {                                                                     \
    ++checks;                                                              \
    if (!(condition)) {                                                    \
      std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
      std::exit(1);                                                        \
    }                                                                      \
  } while (false)

inline long checks = 0;
inline std::mt19937 generator(0);

// From low to high, both included.
inline int draw(int low, int high) { return low + int(generator() % (high - low + 1)); }

void check_kernels(const lattice::KernelSet& set);
void check_transformer(const lattice::KernelSet& set);
void check_geometry();
void check_octree();
void check_features();
void check_pool();
