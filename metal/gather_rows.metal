// out[r] = x[rows[r]], or the fill. One thread per element.
// buffers: x, rows, fills -> out; sizes: sources, channels
const int c = thread_position_in_grid.x, r = thread_position_in_grid.y;
out[at(r, channels, c)] = T(element(x, rows[r], sources, c, channels, fills[0]));
