// A random matrix that is never stored. Each stream (a row or a column) skips from one connection
// to the next by geometric gaps. All of it is integer arithmetic, so every back end draws the same
// matrix; docs/events.md gives the definition.
#pragma once

#include <cstdint>

namespace lattice {

constexpr int kLevels = 1 << 16;

struct RandomStreams {
  int64_t count, length;
  uint32_t seed[2];
  int levels;
  uint32_t survival[31];  // (1 - prob) ^ (2 ^ level), scaled by 2^32
};

// Fills offsets[0 .. count] with where each stream's connections start.
void count_connections(const RandomStreams& streams, int32_t* offsets);
void list_connections(const RandomStreams& streams, const int32_t* offsets, int32_t* positions);

// Unnamed, because each instruction set's kernels have their own copy.
namespace {

template <class Words>  // a uint32_t, or a vector of them
inline __attribute__((always_inline)) Words scramble(Words h) {
  h = (h ^ h >> 16) * 0x85ebca6bu;
  h = (h ^ h >> 13) * 0xc2b2ae35u;
  return h ^ h >> 16;
}

// Which of kLevels weights each connection of a stream has. It draws as the gaps do, by the
// complement of the seed.
struct LevelDraws {
  LevelDraws(const RandomStreams& s, uint32_t stream)
      : first_key(scramble(scramble(stream) ^ ~s.seed[0])),
        second_key(scramble(stream * 0x9e3779b9u + ~s.seed[1])) {}

  uint32_t operator()(uint32_t position) const {
    return scramble(scramble(position + first_key) ^ second_key) >> 16;
  }

  uint32_t first_key, second_key;
};

// Calls visit(position) for each connection of a stream, in rising order.
template <class F>
inline __attribute__((always_inline)) void walk_stream(const RandomStreams& s, uint32_t stream,
                                                       F visit) {
  constexpr int kDraws = 32;  // drawn side by side, for the vector unit
  const uint32_t first_key = scramble(scramble(stream) ^ s.seed[0]);
  const uint32_t second_key = scramble(stream * 0x9e3779b9u + s.seed[1]);
  int64_t position = -1;
  for (uint32_t counter = 0;; counter += kDraws) {
    uint32_t draw[kDraws], survival[kDraws], gap[kDraws];
    for (int i = 0; i < kDraws; ++i) {
      draw[i] = scramble(scramble(counter + i + first_key) ^ second_key);
      survival[i] = 0xffffffffu, gap[i] = 0;
    }
    // The longest gap whose chance of survival exceeds the draw, found bit by bit.
    for (int level = s.levels - 1; level >= 0; --level)
      for (int i = 0; i < kDraws; ++i) {
        const uint32_t longer = uint64_t(survival[i]) * s.survival[level] >> 32;
        const uint32_t taken = -uint32_t(longer > draw[i]);
        survival[i] = (longer & taken) | (survival[i] & ~taken);
        gap[i] |= taken & 1u << level;
      }
    for (int i = 0; i < kDraws; ++i) {
      if ((position += int64_t(gap[i]) + 1) >= s.length) return;
      visit(position);
    }
  }
}

inline int64_t expected_connections(const RandomStreams& s) {
  return 32 + int64_t(s.length * (s.levels ? 1 - s.survival[0] * 0x1p-32 : 1));
}

}  // namespace
}  // namespace lattice
