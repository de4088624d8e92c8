// Sums the events that each random stream connects to. One thread per stream and column.
// buffers: x, law -> out; sizes: positions, columns, levels
#include "random.h"
const int column = thread_position_in_grid.x, stream = thread_position_in_grid.y;
float total = 0.0f;
long position = -1;
for (uint counter = 0;; ++counter) {
  position += long(random_gap(law, levels, uint(stream), counter)) + 1;
  if (position >= positions) break;
  total += x[position * columns + column];
}
out[at(stream, columns, column)] = total;
