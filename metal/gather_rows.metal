// out[r] = x[rows[r]], or the fill. One thread per four channels.
// buffers: x, rows -> out; sizes: sources, channels, fill (as the bits of a float)
const int first = 4 * int(thread_position_in_grid.x), r = thread_position_in_grid.y;
float values[4];
load_run<4>(values, row_of(x, rows[r], sources, channels), first, as_type<float>(fill));
store_run<4>(out + at(r, channels, 0), first, channels, values);
