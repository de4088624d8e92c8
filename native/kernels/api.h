// The kernels' arguments: plain pointers, with nothing of coordinates, MLX or Python.
//
// A row number outside its matrix means "absent", and segment offsets are clamped, so no table can
// make a kernel leave its buffers.
#pragma once

#include <cstdint>

#include "geometry/streams.h"

namespace lattice {

enum class Type { f32, f16, bf16 };

struct Matrix {  // row-contiguous
  void* data = nullptr;
  int64_t rows = 0, cols = 0;
};

struct Segments {  // CSR
  const int32_t* offsets = nullptr;
  const int32_t* indices = nullptr;
  int64_t count = 0, edges = 0;
};

struct Side {  // x[rows], or x itself without rows
  Matrix x;
  const int32_t* rows;
  float fill;
};

struct GatherRows {
  Type type;
  Side side;
  Matrix out;
};

enum class JoinOp { add, sub, mul, div, maximum, minimum, gate, cat };

struct JoinRows {
  Type type;
  JoinOp op;
  Side lhs, rhs;
  Matrix out;
};

struct SegmentSum {
  Type type;
  Matrix x;
  Segments segments;
  const float* weights;  // one per edge, or null
  bool mean;
  Matrix out;
};

// segment_max writes `winners`, the input row behind each maximum. segment_route reads them to send
// a gradient x back along the reversed segments.
struct SegmentMax {
  Type type;
  Matrix x;
  Segments segments;
  int32_t* winners;
  Matrix out;
};

struct SampledDot {  // out[e] = a[segment of e] . b[indices[e]]
  Type type;
  Matrix a, b;
  Segments segments;
  float* out;
};

struct Table {  // neighbours[tap][output row]; null is the one-tap identity
  const int32_t* neighbours;
  int64_t taps;
};

// relu((sum + bias - mean) * scale / sqrt(var + eps) + shift + residual). The bias, the four
// vectors of the norm together, and the residual may each be null.
struct Epilogue {
  const float* bias = nullptr;
  const float *mean = nullptr, *var = nullptr, *scale = nullptr, *shift = nullptr;
  const void* residual = nullptr;
  float eps = 0;
  bool relu = false;
};

struct Finish {  // an epilogue on its own
  Type type;
  Matrix x;
  Epilogue epilogue;
  Matrix out;
};

// A weight as code * scale + bias, with the output channels side by side.
struct PackedWeight {
  const uint32_t* words = nullptr;  // [tap][word][out channel], the first input in the low bits
  const float *scales = nullptr, *biases = nullptr;  // [tap][group of inputs][out channel]
  int64_t bits = 0, group_size = 0, word_count = 0, group_count = 0;
};

struct GatherGemm {
  Type type;
  Matrix x;
  Table table;
  int64_t groups;
  const void* weight;  // [out channel][tap][in channel of the group]
  int64_t weight_strides[3];
  Epilogue epilogue;
  Matrix out;
  PackedWeight packed = {};  // stands in for `weight`, if it has words
};

struct GatherOuter {
  Type type;
  Matrix x, grad;
  Table table;
  int64_t groups;
  float* out;  // laid out like the weight
};

struct Affine {  // (x - centre) * scale + shift + residual * residual_scale
  Type type;
  Matrix x;
  const void* residual;       // or null
  const float* coefficients;  // [4][channels], in the order above
  bool relu;
  Matrix out;
};

struct ChannelSums {  // sum(a - centres[0]) and sum((a - centres[0]) * (b - centres[1]))
  Type type;
  Matrix a, b;
  const float* centres;
  float* out;
};

struct Normalize {  // by the rows' own mean and variance, towards which the running ones move
  Type type;
  Matrix x;
  const float *scale, *shift;
  const void* residual;  // or null
  const float *running_mean, *running_var;
  float eps, momentum;
  bool relu;
  Matrix out;
  float* moments;  // [2][channels]: the mean, then the variance
  float *moved_mean, *moved_var;
};

struct NormalizeGradient {  // from the result's gradient before any ReLU
  Type type;
  Matrix x;
  const float *scale, *moments;
  Matrix grad;
  float eps;
  Matrix by_x;
  float *by_scale, *by_shift;
};

struct Events {  // [source][column], or [column][source] if batch_major; the result follows suit
  const void* data;
  bool bytes;   // booleans, else float32
  bool binary;  // every non-zero counts as 1
  bool batch_major;
  int64_t sources, columns;
};

struct WeightedSegments {
  Segments segments;
  const void* weights;
  const int32_t* order = nullptr;  // where each edge's weight stands, unless at the edge's place
};

struct EventProduct {
  Type type;  // of the weights
  bool shared_weight;
  WeightedSegments by_source, by_target;  // either may be missing
  Events events;
  int64_t targets;
  float* out;
};

struct RandomProduct {
  RandomStreams streams;
  bool push;  // the events select streams; otherwise each stream is one result
  Events events;
  float* out;
  const float* levels = nullptr;  // kLevels weights, of which each connection draws one; or all 1
};

struct EventUpdate {  // each edge of an active source gains its target's trace, within bounds
  Type type;          // of the weights
  WeightedSegments by_source;  // `out` may be its weights
  Events events;
  const float* trace;
  int64_t targets;
  float low, high;
  void* out;
};

struct AdamStep {
  int64_t count;
  const float *values, *grad, *mean, *square;
  const float* rates;  // what the decay keeps of a value, the step's length, and the root's factor
  float first_decay, first_gain, second_decay, second_gain, eps;
  float *out, *new_mean, *new_square;
};

struct Dropping {  // a value whose draw is below the threshold becomes 0; the rest take the gain
  const uint32_t* seed = nullptr;  // two words, or null for no dropout
  uint32_t threshold = 0;
  float gain = 1;
};

struct Heads {  // [row][head][channel], through strides
  void* data;
  int64_t rows, strides[3];
};

struct PositionBias {  // a score gains table[head][axis][clamped difference of the two cells]
  const float* table = nullptr;
  const int32_t *query_cells = nullptr, *key_cells = nullptr;  // [row][axis]
  int64_t axes = 0, bins = 0;
};

// Each segment's queries attend to its keys. No row is a query twice.
struct Attention {
  Type type;
  int64_t heads, size;
  Heads q, k, v;
  Segments queries, keys;
  float scale;
  PositionBias bias;
  Dropping dropping;
  Heads out;       // contiguous where it is written
  float* softmax;  // [row][head][2]: a weight is 2 ^ (score * log2(e) - first) * second
};

struct AttentionGradient {
  Attention forward;
  Heads grad;
  void *by_q, *by_k, *by_v;  // the last two have a row for each edge of the keys
  float* by_table;
};

enum class Activation { sigmoid, silu, gelu, gelu_tanh, leaky_relu, tanh, softplus, elu, step };

// In the row-wise kernels, `grad` is the result's gradient or null. With it, `out` receives that
// of x. Both are shaped and typed like x.
struct Activate {
  Type type;
  Activation kind;
  float parameters[2];
  Matrix x;
  const float* slopes;  // null, or a leaky ReLU's slope for each channel
  const void* grad;
  void* out;
};

struct Dropout {
  Type type;
  Matrix x;
  Dropping dropping;
  bool whole_rows;
  void* out;
};

struct RowNorm {  // layer norm if centred, else RMS norm; scale and shift may each be null
  Type type;
  Matrix x;
  const float *scale, *shift;
  float eps;
  bool centred;
  void* out;
};

struct RowNormGradient {
  RowNorm forward;
  const void* grad;
  float *by_scale, *by_shift;
};

struct Softmax {
  Type type;
  Matrix x;
  const void* grad;
  bool logarithm;
  void* out;
};

struct CrossEntropy {  // a label that is neither a class nor `ignored` gives NaN
  Type type;
  Matrix logits;
  const int32_t* labels;  // or null, and then `chances`, which is like the logits
  const void* chances;
  const float *class_weights, *grad;  // each may be null; grad has a value for each row
  float smoothing;
  int32_t ignored;
  float* losses;    // without grad
  void* by_logits;  // with it
};

struct KernelSet {
  const char* name;
  void (*gather_rows)(const GatherRows&);
  void (*join_rows)(const JoinRows&);
  void (*segment_sum)(const SegmentSum&);
  void (*segment_max)(const SegmentMax&);
  void (*segment_route)(const SegmentMax&);
  void (*sampled_dot)(const SampledDot&);
  void (*gather_gemm)(const GatherGemm&);
  void (*gather_outer)(const GatherOuter&);
  void (*finish)(const Finish&);
  void (*affine)(const Affine&);
  void (*channel_sums)(const ChannelSums&);
  void (*normalize)(const Normalize&);
  void (*normalize_gradient)(const NormalizeGradient&);
  void (*event_product)(const EventProduct&);
  void (*random_product)(const RandomProduct&);
  void (*event_update)(const EventUpdate&);
  void (*attention)(const Attention&);
  void (*attention_gradient)(const AttentionGradient&);
  void (*activate)(const Activate&);
  void (*dropout)(const Dropout&);
  void (*row_norm)(const RowNorm&);
  void (*row_norm_gradient)(const RowNormGradient&);
  void (*softmax)(const Softmax&);
  void (*cross_entropy)(const CrossEntropy&);
  void (*adam_step)(const AdamStep&);
  int64_t (*multiply_add)(int64_t rounds);  // in registers, for benchmarks; gives its operations
};

// The sets that this CPU can run, fastest first; null past the last.
const KernelSet* supported_kernels(int rank);

}  // namespace lattice
