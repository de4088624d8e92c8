// One step of AdamW. One thread per value.
// buffers: values, grad, mean, square, rates -> out, new_mean, new_square
// sizes: the bits of first_decay, second_decay, eps, first_gain, second_gain
const uint i = thread_position_in_grid.x;
const float g = grad[i];
const float m = as_type<float>(first_decay_bits) * mean[i] + as_type<float>(first_gain_bits) * g;
const float v = as_type<float>(second_decay_bits) * square[i] + as_type<float>(second_gain_bits) * (g * g);
new_mean[i] = m;
new_square[i] = v;
out[i] = values[i] * rates[0] - rates[1] * m / (precise::sqrt(v) * rates[2] + as_type<float>(eps_bits));
