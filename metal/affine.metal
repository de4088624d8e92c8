// (x - centre) * scale + shift + residual * residual_scale, then ReLU. One thread per element.
// buffers: x, residual, coefficients -> out; sizes: channels, has_residual, relu
const int c = thread_position_in_grid.x;
const long i = at(thread_position_in_grid.y, channels, c);
float y = (float(x[i]) - coefficients[c]) * coefficients[channels + c] + coefficients[2 * channels + c];
if (has_residual) y += float(residual[i]) * coefficients[3 * channels + c];
out[i] = T(relu && y < 0.0f ? 0.0f : y);
