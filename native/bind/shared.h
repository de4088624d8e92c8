// What the two extension modules share. Nothing here knows of MLX.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "geometry/streams.h"
#include "runtime/pool.h"

namespace lattice {

namespace nb = nanobind;

inline void require(bool holds, const char* expectation) {
  if (!holds) throw std::invalid_argument(expectation);
}

// The geometry module owns the thread pool, and lends it to the kernels in a capsule.
struct LentPool {
  decltype(&lattice::thread_count) thread_count;
  decltype(&lattice::run_tasks) run_tasks;
};

// count, length, the two seed words, and the survival chance of each level
using StreamFields = std::tuple<int, int, std::array<uint32_t, 2>, std::vector<uint32_t>>;

inline RandomStreams streams_of(const StreamFields& fields) {
  const auto& [count, length, seed, survival] = fields;
  require(count >= 0 && length >= 0 && survival.size() <= 31, "expected valid random streams");
  RandomStreams streams{count, length, {seed[0], seed[1]}, int(survival.size()), {}};
  std::copy(survival.begin(), survival.end(), streams.survival);
  return streams;
}

}  // namespace lattice
