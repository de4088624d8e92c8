// Gathers both sides of a join and combines them. One thread per four channels; to concatenate, the
// right side's threads follow the left's.
// buffers: lhs, rhs, lhs_rows, rhs_rows -> out
// sizes: op, and for each side: mapped, sources, channels, fill (as the bits of a float)
const int first = 4 * int(thread_position_in_grid.x), r = thread_position_in_grid.y;
const Line<T> left = row_of(lhs, lhs_mapped ? lhs_rows[r] : r, lhs_sources, lhs_channels);
const Line<T> right = row_of(rhs, rhs_mapped ? rhs_rows[r] : r, rhs_sources, rhs_channels);
float y[4], other[4];
if (op == 7) {
  const bool second = first >= lhs_channels;
  const int column = second ? first - (lhs_channels + 3) / 4 * 4 : first;
  load_run<4>(y, second ? right : left, column, as_type<float>(second ? rhs_fill : lhs_fill));
  store_run<4>(out + at(r, lhs_channels + rhs_channels, second ? lhs_channels : 0), column,
               second ? rhs_channels : lhs_channels, y);
  return;
}
load_run<4>(y, left, first, as_type<float>(lhs_fill));
load_run<4>(other, right, first, as_type<float>(rhs_fill));
UNROLL for (int j = 0; j < 4; ++j) {
  const float a = y[j], b = other[j];
  switch (op) {
    case 0: y[j] = a + b; break;
    case 1: y[j] = a - b; break;
    case 2: y[j] = a * b; break;
    case 3: y[j] = a / b; break;
    case 4: y[j] = a > b || isnan(a) ? a : b; break;
    case 5: y[j] = a < b || isnan(a) ? a : b; break;
    default: y[j] = b > 0.0f ? a : 0.0f;  // the gradient of ReLU
  }
}
store_run<4>(out + at(r, lhs_channels, 0), first, lhs_channels, y);
