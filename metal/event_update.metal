// Copies the weights, and on the way adds a trace to those whose neuron fired. One thread per edge.
// MLX gives a custom kernel no way to write into its input.
// buffers: weights, spikes, trace, firing, other -> out; sizes: low_bits, high_bits
const int edge = thread_position_in_grid.y;
if (spikes[firing[edge]] == 0.0f) {
  out[edge] = weights[edge];
  return;
}
const float low = as_type<float>(low_bits), high = as_type<float>(high_bits);
const float sum = float(weights[edge]) + trace[other[edge]];
out[edge] = T(sum < low ? low : sum > high ? high : sum);
