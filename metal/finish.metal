// A convolution's epilogue on its own. One thread per four channels.
// buffers: x, the epilogue's -> out; sizes: channels, steps
#include "epilogue.h"
const int first = 4 * int(thread_position_in_grid.x), r = thread_position_in_grid.y;
float values[4];
load_run<4>(values, Line<T>{x + at(r, channels, 0), channels}, first);
const Folded<4> folded = folded_run<4>(BOUND_EPILOGUE, first, channels);
finish_run<4>(out, values, BOUND_EPILOGUE, folded, r, channels, first, channels);
