// Gathers both sides of a join and combines them. One thread per element.
// buffers: lhs, rhs, lhs_rows, rhs_rows, fills -> out
// sizes: op, lhs_mapped, lhs_sources, lhs_channels, rhs_mapped, rhs_sources, rhs_channels, channels
const int c = thread_position_in_grid.x, r = thread_position_in_grid.y;
const int left_row = lhs_mapped ? lhs_rows[r] : r, right_row = rhs_mapped ? rhs_rows[r] : r;
const int right_c = op == 7 && c >= lhs_channels ? c - lhs_channels : c;
const float a = element(lhs, left_row, lhs_sources, c, lhs_channels, fills[0]);
const float b = element(rhs, right_row, rhs_sources, right_c, rhs_channels, fills[1]);
float y;
switch (op) {
  case 0: y = a + b; break;
  case 1: y = a - b; break;
  case 2: y = a * b; break;
  case 3: y = a / b; break;
  case 4: y = a > b || isnan(a) ? a : b; break;
  case 5: y = a < b || isnan(a) ? a : b; break;
  case 6: y = b > 0.0f ? a : 0.0f; break;   // the gradient of ReLU
  default: y = c < lhs_channels ? a : b;  // concatenation
}
out[at(r, channels, c)] = T(y);
