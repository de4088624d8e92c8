// The one lazy MLX primitive, which runs any kernel on the CPU stream.
#pragma once

#include <atomic>
#include <optional>

#include "bind/array_caster.h"
#include "bind/shared.h"
#include "kernels/api.h"
#include "mlx/allocator.h"
#include "mlx/array.h"

namespace lattice {

namespace mx = mlx::core;
using mx::array;
using Arrays = std::vector<array>;
using Optional = std::optional<array>;

extern std::atomic<const KernelSet*> active_kernels;

void bind_kernels(nb::module_& m);
void bind_events(nb::module_& m);
void bind_attention(nb::module_& m);
void bind_rowwise(nb::module_& m);
void bind_profile(nb::module_& m);
void bind_replay(nb::module_& m);

// MLX 0.32.1 hands out a bare buffer, and later versions an owner of one.
using Allocation = decltype(mx::allocator::malloc(0));
Allocation allocate(size_t bytes);

// An evaluated array as a kernel sees it. A missing optional input has no data.
struct View {
  void* data = nullptr;
  int64_t rows = 0, cols = 0, strides[3] = {};
  int64_t item = 0;
  bool scattered = false;

  operator Matrix() const { return {data, rows, cols}; }
  template <class T>
  operator T*() const {
    return static_cast<T*>(data);
  }
};
using Views = std::vector<View>;  // the inputs, then the outputs
using Body = std::function<void(const KernelSet&, const Views&)>;

// As `overwritable`: the first input, and it is worth waiting for the kernels that still read it.
constexpr int kWaitToOverwrite = -1;

// Vectors and matrices reach `body` row-contiguous. An array with three axes keeps its strides.
// The first output may take over the buffer of one of the first `overwritable` inputs.
Arrays launch(const char* name, const std::vector<Optional>& inputs, std::vector<mx::Shape> shapes,
              const std::vector<mx::Dtype>& dtypes, Body body, int overwritable = 0);

}  // namespace lattice
