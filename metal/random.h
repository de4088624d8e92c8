// Counter-based random numbers; native/geometry/streams.h makes the same ones.

inline uint scramble(uint h) {
  h = (h ^ (h >> 16)) * 0x85ebca6bu;
  h = (h ^ (h >> 13)) * 0xc2b2ae35u;
  return h ^ (h >> 16);
}

inline uint random_draw(const device uint* seed, uint stream, uint counter) {
  const uint first_key = scramble(scramble(stream) ^ seed[0]);
  const uint second_key = scramble(stream * 0x9e3779b9u + seed[1]);
  return scramble(scramble(counter + first_key) ^ second_key);
}

// How many positions a random stream skips at one draw. `law` is two seed words, then the chance
// of surviving 2^level positions.
inline uint random_gap(const device uint* law, int levels, uint stream, uint counter) {
  const uint draw = random_draw(law, stream, counter);
  uint survival = 0xffffffffu, gap = 0;
  for (int level = levels - 1; level >= 0; --level) {
    const uint longer = mulhi(survival, law[2 + level]);
    if (longer > draw) {
      survival = longer;
      gap |= 1u << level;
    }
  }
  return gap;
}

// Which of 2^16 weights a connection has. It draws as the gaps do, by the complement of the seed.
inline uint random_level(const device uint* law, uint stream, uint position) {
  const uint first_key = scramble(scramble(stream) ^ ~law[0]);
  const uint second_key = scramble(stream * 0x9e3779b9u + ~law[1]);
  return scramble(scramble(position + first_key) ^ second_key) >> 16;
}
