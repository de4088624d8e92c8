// 24 arrays end to end, where MLX would copy each with a launch of its own. One thread per element.
// buffers: part0 to part23 -> out; sizes: size0 to size23
const int i = thread_position_in_grid.x;
int offset = i;
#define TAKE(n)                  \
  if (offset < size##n) {        \
    out[i] = part##n[offset];    \
    return;                      \
  }                              \
  offset -= size##n;
TAKE(0) TAKE(1) TAKE(2) TAKE(3) TAKE(4) TAKE(5) TAKE(6) TAKE(7)
TAKE(8) TAKE(9) TAKE(10) TAKE(11) TAKE(12) TAKE(13) TAKE(14) TAKE(15)
TAKE(16) TAKE(17) TAKE(18) TAKE(19) TAKE(20) TAKE(21) TAKE(22) TAKE(23)
#undef TAKE
