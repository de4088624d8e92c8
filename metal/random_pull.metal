// Sums the events that each random stream connects to. One thread per stream and column.
// buffers: x, law, weights -> out; sizes: positions, columns, levels, weighted
#include "random.h"
const int column = thread_position_in_grid.x, stream = thread_position_in_grid.y;
float total = 0.0f, run = 0.0f;
long position = -1;
for (uint counter = 0;; ++counter) {
  position += long(random_gap(law, levels, uint(stream), counter)) + 1;
  if (position >= positions) break;
  const float weight = weighted ? weights[random_level(law, uint(stream), uint(position))] : 1.0f;
  run += weight * x[position * columns + column];
  if (counter % 256 == 255) {
    total += run;
    run = 0.0f;
  }
}
out[at(stream, columns, column)] = total + run;
