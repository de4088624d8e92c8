// Lays a piece of a weight out for the register tile: in panels of kPanel output channels, each
// stored input channel by input channel, as floats.
#pragma once

#include "kernels/tile.h"

namespace lattice {
namespace {

template <class T, int kPanel>
class Panels {
 public:
  explicit Panels(const GatherGemm& args) : a(args), width(a.out.cols / a.groups) {}

  // `columns` count within the group, and may end at the next whole vector past its width.
  void pack(int64_t group, int64_t tap, Range inputs, Range columns, float* to) const {
    const int64_t depth = inputs.end - inputs.begin;
    for (int64_t column = columns.begin; column < columns.end; column += kPanel) {
      const int64_t span = lesser(kPanel, columns.end - column);
      const Piece piece{tap, inputs, group * width + column, lesser(span, width - column),
                        to,  span};
      if (piece.outputs < span) memset(to, 0, span * depth * sizeof(float));
      if (a.packed.words)
        unpack(piece);
      else if (a.weight_strides[0] == 1)  // the inner loop follows the source's contiguous axis
        copy(piece);
      else
        for (int64_t o = 0; o < piece.outputs; o += kLanes) turn(piece, o);
      to += span * depth;
    }
  }

 private:
  struct Piece {
    int64_t tap;
    Range inputs;
    int64_t first_output, outputs;
    float* to;
    int64_t span;
  };

  const T* source(const Piece& piece, int64_t output, int64_t input) const {
    const int64_t* strides = a.weight_strides;
    return static_cast<const T*>(a.weight) + (piece.first_output + output) * strides[0] +
           piece.tap * strides[1] + input * strides[2];
  }

  void copy(const Piece piece) const {
    constexpr int64_t kAhead = 16;
    float* to = piece.to;
    for (int64_t i = piece.inputs.begin; i < piece.inputs.end; ++i, to += piece.span) {
      if (i + kAhead < piece.inputs.end) prefetch_row(source(piece, 0, i + kAhead), piece.outputs);
      convert(source(piece, 0, i), to, piece.outputs);
    }
  }

  // Up to kLanes output channels, whose weights lie apart in the source.
  void turn(const Piece piece, int64_t first) const {
    const int64_t by_output = a.weight_strides[0], by_input = a.weight_strides[2];
    const int64_t depth = piece.inputs.end - piece.inputs.begin;
    const int64_t outputs = lesser(kLanes, piece.outputs - first);
    const bool has_more = piece.first_output + first + 2 * kLanes <= a.out.cols;
    const T* from = source(piece, first, piece.inputs.begin);
    float* to = piece.to + first;
    int64_t i = 0;
    for (float square[kLanes * kLanes]; by_input == 1 && i + kLanes <= depth; i += kLanes) {
      for (int o = 0; o < kLanes; ++o) {
        if (has_more) __builtin_prefetch(from + (o + kLanes) * by_output + i, 0, 2);
        store(square + o * kLanes, o < outputs ? load(from + o * by_output + i) : Vec<>{});
      }
      transpose(square, kLanes, kLanes, kLanes, 1, to + i * piece.span, piece.span);
    }
    for (; i < depth; ++i)
      for (int64_t o = 0; o < outputs; ++o)
        to[i * piece.span + o] = scalar(from + o * by_output + i * by_input);
  }

  // Each value is rounded to T, as any weight is.
  void unpack(const Piece piece) const {
    const PackedWeight w = a.packed;
    const int64_t pitch = a.out.cols;
    const uint32_t mask = (1u << w.bits) - 1;
    float* to = piece.to;
    for (int64_t i = piece.inputs.begin; i < piece.inputs.end; ++i, to += piece.span) {
      const int shift = i * w.bits % 32;
      const uint32_t* words =
          w.words + (piece.tap * w.word_count + i * w.bits / 32) * pitch + piece.first_output;
      const int64_t at =
          (piece.tap * w.group_count + i / w.group_size) * pitch + piece.first_output;
      for_lanes(piece.outputs, [&]<int N>(int64_t o) {
        const auto codes = (IntVec<N>)(read<BitVec<N>>(words + o) >> shift & mask);
        T rounded[N];
        store<N>(rounded, __builtin_convertvector(codes, Vec<N>) * load<N>(w.scales + at + o) +
                              load<N>(w.biases + at + o));
        store<N>(to + o, load<N>(rounded));
      });
    }
  }

  const GatherGemm a;
  const int64_t width;
};

}  // namespace
}  // namespace lattice
