#include "bind/primitive.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <unistd.h>

#include <bit>
#include <chrono>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>

#include "bind/backlog.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace lattice {

std::atomic<const KernelSet*> active_kernels{supported_kernels(0)};

// Row counts change with every cloud. Rounding sizes up to one of 16 steps per doubling lets MLX's
// buffer pool reuse what it holds; the spare pages are never touched.
Allocation allocate(size_t bytes) {
  const size_t step = std::max<size_t>(std::bit_floor(bytes) / 16, 1);
  Allocation data = mx::allocator::malloc((bytes + step - 1) / step * step);
  void* const start = [](auto& held) {
    if constexpr (requires { held.buffer(); })
      return held.buffer().raw_ptr();
    else
      return held.raw_ptr();
  }(data);
  if (bytes > 0 && !start) throw std::bad_alloc();
  advise_huge_pages(start, bytes);
  return data;
}

namespace {

// MLX's buffers on a CPU start anywhere in a cache line, so that every vector would straddle two.
void allocate_aligned(array& out) {
  constexpr size_t kLine = 64;
  const bool large = out.nbytes() >= 64 * kLine;
  out.set_data(allocate(out.nbytes() + large * kLine));
  if (const size_t skip = -reinterpret_cast<uintptr_t>(out.data<char>()) % kLine; large && skip)
    out.copy_shared_buffer(out, mx::Strides(out.strides()), out.flags(), out.data_size(),
                           skip / out.itemsize());
}

// The seconds that each kernel has run since profiling began.
std::atomic<bool> profiling;
std::mutex profile_lock;
std::map<std::string, double> profile;

// This thread's. A forked child starts afresh, since the kernels that were queued will never run.
std::shared_ptr<Backlog> backlog() {
  thread_local std::shared_ptr<Backlog> own;
  thread_local pid_t process = 0;
  if (process != getpid()) own = std::make_shared<Backlog>(), process = getpid();
  return own;
}

View view_of(const array& a) {
  View view{nullptr, a.shape(0), a.ndim() > 1 ? a.shape(1) : 1};
  if (a.buffer().ptr()) view.data = const_cast<char*>(a.data<char>());
  std::copy(a.strides().begin(), a.strides().end(), view.strides);
  view.item = a.itemsize();
  view.scattered = a.ndim() < 3 && a.size() > 0 && !a.flags().row_contiguous;
  return view;
}

// mx::contiguous would do this on one thread, and also for arrays whose buffer is merely roomy.
template <class T>
void compact(const View& from, T* to) {
  parallel_ranges(from.rows, std::max<int64_t>(16, 32768 / from.cols),
                  [&](int64_t begin, int64_t end) {
                    for (int64_t r = begin; r < end; ++r) {
                      const T* row = static_cast<const T*>(from.data) + r * from.strides[0];
                      if (from.strides[1] == 1)
                        std::copy_n(row, from.cols, to + r * from.cols);
                      else
                        for (int64_t c = 0; c < from.cols; ++c)
                          to[r * from.cols + c] = row[c * from.strides[1]];
                    }
                  });
}

// MLX holds a kernel's inputs until it has run, and so cannot donate them to the next. This waits
// for what is queued, but no longer than a copy would take: the stream may be waiting for us.
void await_readers(const array& input, mx::Stream stream) {
  if (input.nbytes() < (1 << 18) || input.is_donatable()) return;
  const auto drained = std::make_shared<std::atomic<bool>>();
  mx::cpu::get_command_encoder(stream).dispatch([drained] { *drained = true; });
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::nanoseconds(input.nbytes());
  while (!*drained && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

class Kernel : public mx::Primitive {
 public:
  Kernel(const char* name, std::vector<bool> given, Body body, int overwritable)
      : Primitive(mx::default_stream(mx::Device::cpu)),
        name_(name),
        given_(std::move(given)),
        body_(std::move(body)),
        overwritable_(std::abs(overwritable)),
        waits_(overwritable == kWaitToOverwrite) {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    Views views;
    auto input = inputs.begin();
    for (const bool given : given_) views.push_back(given ? view_of(*input++) : View());
    if (waits_) await_readers(inputs[0], stream());
    const auto queue = !waits_ && outputs[0].nbytes() >= Backlog::kLarge ? backlog() : nullptr;
    if (queue) queue->wait();
    for (array& out : outputs) {
      const auto spare =
          std::find_if(inputs.begin(), inputs.begin() + overwritable_, [&](const array& a) {
            return a.is_donatable() && a.flags().row_contiguous && a.shape() == out.shape() &&
                   a.dtype() == out.dtype();
          });
      if (&out == &outputs[0] && spare != inputs.begin() + overwritable_)
        out.copy_shared_buffer(*spare);
      else
        allocate_aligned(out);
      views.push_back(view_of(out));
    }
    if (queue) queue->add();
    mx::cpu::get_command_encoder(stream()).dispatch(
        [name = name_, body = body_, set = set_, views, queue]() mutable {
          const Backlog::Turn turn(queue.get());
          const auto start = std::chrono::steady_clock::now();
          std::deque<Buffer> copies;
          for (View& view : views) {
            if (!view.scattered) continue;
            const Buffer& copy = copies.emplace_back(view.rows * view.cols * view.item);
            if (view.item == 1) compact(view, copy.as<uint8_t>());
            if (view.item == 2) compact(view, copy.as<uint16_t>());
            if (view.item == 4) compact(view, copy.as<uint32_t>());
            view.data = copy.as<void>();
          }
          body(*set, views);
          if (!profiling) return;
          const std::lock_guard locked(profile_lock);
          profile[name] +=
              std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
        });
  }

  void eval_gpu(const Arrays&, Arrays&) override {
    throw std::logic_error("native kernels run on a CPU stream");
  }

  const char* name() const override { return name_; }

 private:
  const char* name_;
  const KernelSet* set_ = active_kernels;
  std::vector<bool> given_;
  Body body_;
  int overwritable_;
  bool waits_;
};

}  // namespace

void bind_profile(nb::module_& m) {
  m.def("start_profile", [] { profiling = true; });
  m.def("stop_profile", [] {
    const std::lock_guard locked(profile_lock);
    profiling = false;
    return std::exchange(profile, {});
  });
}

Arrays launch(const char* name, const std::vector<Optional>& inputs, std::vector<mx::Shape> shapes,
              const std::vector<mx::Dtype>& dtypes, Body body, int overwritable) {
  Arrays present;
  std::vector<bool> given;
  for (const Optional& input : inputs) {
    if (input) present.push_back(*input);
    given.push_back(input.has_value());
  }
  auto kernel = std::make_shared<Kernel>(name, std::move(given), std::move(body), overwritable);
  return array::make_arrays(std::move(shapes), dtypes, kernel, present);
}

}  // namespace lattice
