// The module _kernels, which links to MLX's C++ ABI and so serves one version of MLX.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bind/primitive.h"
#include "mlx/scheduler.h"

namespace lattice {
namespace {

const LentPool* pool;

// An evaluated array that belongs to no stream, so any thread may use it.
array uninitialized(const std::vector<int32_t>& shape, const std::string& type) {
  const mx::Dtype dtype = type == "float32" ? mx::float32
                          : type == "int32" ? mx::int32
                                            : mx::uint32;
  size_t bytes = mx::size_of(dtype);
  for (const auto extent : shape) bytes *= extent;
  return array(allocate(bytes), mx::Shape(shape.begin(), shape.end()), dtype);
}

}  // namespace

int thread_count() { return pool->thread_count(); }

void run_tasks(int64_t count, void (*task)(void*, int64_t), void* context) {
  pool->run_tasks(count, task, context);
}

}  // namespace lattice

NB_MODULE(_kernels, m) {
  using namespace lattice;
  if (!find_array_type()) throw nb::import_error("MLX was built with another nanobind");
  const nb::capsule lent = nb::module_::import_("mlx_lattice._geometry").attr("pool");
  pool = static_cast<const LentPool*>(lent.data());
  // A forked child has none of the threads of MLX's streams, and would wait for them for ever. The
  // old scheduler cannot be destroyed without them; a new one starts a thread when it needs one.
  m.def("restart_streams", [] { new (&mx::scheduler::scheduler()) mx::scheduler::Scheduler(); });
  m.def("uninitialized", uninitialized);
  m.def("value_id", [](const array& a) { return a.id(); });
  m.def("is_traced", [](const array& a) { return a.is_tracer(); });
  // MLX has no public query for this, but an array marked as a tracer says so only inside one.
  m.def("in_transform", [] {
    array probe(mx::Shape{}, mx::bool_, nullptr, {});
    probe.set_tracer(true);
    return probe.is_tracer();
  });
  bind_kernels(m);
  bind_events(m);
  bind_attention(m);
  bind_rowwise(m);
  bind_profile(m);
  bind_replay(m);
}
