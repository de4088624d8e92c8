// (x - centre) * scale + shift + residual * residual_scale, then ReLU. One thread per four channels.
// buffers: x, residual, coefficients -> out; sizes: channels, has_residual, relu
const int first = 4 * int(thread_position_in_grid.x);
const long row = at(thread_position_in_grid.y, channels, 0);
float y[4], skip[4], by[4][4];
UNROLL for (int i = 0; i < 4; ++i) load_run<4>(by[i], row_of(coefficients, i, 4, channels), first);
load_run<4>(y, Line<T>{x + row, channels}, first);
load_run<4>(skip, Line<T>{residual + row, has_residual ? channels : 0}, first);
UNROLL for (int j = 0; j < 4; ++j) {
  y[j] = (y[j] - by[0][j]) * by[1][j] + by[2][j];
  if (has_residual) y[j] += skip[j] * by[3][j];
  if (relu && y[j] < 0.0f) y[j] = 0.0f;
}
store_run<4>(out + row, first, channels, y);
