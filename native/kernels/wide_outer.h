// The weight gradient of a wide layer. A task owns one block of one tap's matrix, and adds all of
// that tap's pairs to it in their order, so it needs no room but its own caches.
#pragma once

#include "kernels/tile.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace lattice {
namespace {

template <class T, int kRows, int kVectors>
class WideOuterPlan {
 public:
  explicit WideOuterPlan(const GatherOuter& args)
      : a(args), inputs(a.x.cols / a.groups), outputs(a.grad.cols / a.groups) {}

  // The split touches the order of no sum, so it may follow the thread count.
  void run() const {
    const int64_t columns = round_up(ceil_div(inputs, ceil_div(inputs, kMostInputs)), kPanel);
    const int64_t across = ceil_div(inputs, columns), others = a.groups * a.table.taps * across;
    const int64_t parts =
        greater(ceil_div(outputs, kMostOutputs), ceil_div(thread_count(), others));
    const int64_t lines = round_up(ceil_div(outputs, parts), kRows),
                  down = ceil_div(outputs, lines);
    parallel_tasks(others * down, [&](int64_t task) {
      const int64_t output = task % down * lines, input = task / down % across * columns;
      const int64_t matrix = task / down / across;
      run_block({matrix / a.table.taps,
                 matrix % a.table.taps,
                 {output, lesser(output + lines, outputs)},
                 {input, lesser(input + columns, inputs)}});
    });
  }

 private:
  static constexpr int kPanel = kVectors * kLanes;
  static constexpr int64_t kMostInputs = 256, kMostOutputs = 264, kChunk = 128;

  struct Block {
    int64_t group, tap;
    Range outputs, inputs;
  };

  void run_block(const Block block) const {
    const int64_t lines = block.outputs.end - block.outputs.begin;
    const int64_t width = block.inputs.end - block.inputs.begin, span = round_up(width, kPanel);
    const int64_t step = (ceil_div(lines, 16) | 1) * 16;  // odd, to spread over the cache's sets
    float* panels = scratch(kChunk * (span + step) + lines * span);
    float *grads = panels + kChunk * span, *sums = grads + kChunk * step;
    if (span != width) memset(panels, 0, kChunk * span * sizeof(float));
    memset(sums, 0, lines * span * sizeof(float));
    const T* x = row_of<T>(a.x, 0) + block.group * inputs + block.inputs.begin;
    const T* grad = row_of<T>(a.grad, 0) + block.group * outputs + block.outputs.begin;
    int64_t count = 0;
    for (int64_t first = 0; first < a.grad.rows; first += Pairs::kMostRows) {
      const Range rows{first, lesser(first + Pairs::kMostRows, a.grad.rows)};
      const Pairs pairs(a.table, block.tap, a.grad.rows, a.x.rows, rows);
      for (int64_t p = 0; p < pairs.count; ++p) {
        const int64_t ahead = lesser(p + 4, pairs.count - 1);
        prefetch_row(x + pairs.source[ahead] * a.x.cols, width);
        prefetch_row(grad + (first + pairs.local[ahead]) * a.grad.cols, lines);
        for (int64_t column = 0; column < width; column += kPanel)
          convert(x + pairs.source[p] * a.x.cols + column,
                  panels + column * kChunk + count * kPanel, lesser(kPanel, width - column));
        convert(grad + (first + pairs.local[p]) * a.grad.cols, grads + count * step, lines);
        if (++count < kChunk) continue;
        multiply(grads, step, panels, count, lines, width, sums);
        count = 0;
      }
    }
    if (count) multiply(grads, step, panels, count, lines, width, sums);
    for (int64_t line = 0; line < lines; ++line) {
      const int64_t output = block.group * outputs + block.outputs.begin + line;
      convert(sums + line * span,
              a.out + (output * a.table.taps + block.tap) * inputs + block.inputs.begin, width);
    }
  }

  static void multiply(const float* grads, int64_t step, const float* panels, int64_t count,
                       int64_t lines, int64_t width, float* sums) {
    const int64_t span = round_up(width, kPanel);
    for (int64_t line = 0; line < lines; line += kRows)
      with_count<kRows>(lines - line, [&]<int R>() {
        const float* left[R];
        float* out[R];
        for (int r = 0; r < R; ++r) left[r] = grads + line + r, out[r] = sums + (line + r) * span;
        for (int64_t column = 0; column < width; column += kPanel)
          with_count<kVectors>(ceil_div(width - column, kLanes), [&]<int V>() {
            multiply_tile<R, V>(left, step, panels + column * kChunk, kPanel, count, out, column);
          });
      });
  }

  const GatherOuter a;
  const int64_t inputs, outputs;
};

}  // namespace
}  // namespace lattice
