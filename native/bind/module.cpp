#include "bind/arrays.h"
#include "mlx/scheduler.h"
#include "runtime/pool.h"

NB_MODULE(_native, m) {
  using namespace lattice;
  // The signal handler's exception is already set.
  nb::register_exception_translator([](const std::exception_ptr& error, void*) {
    try {
      std::rethrow_exception(error);
    } catch (const Interrupted&) {
    }
  });
  // A forked child has none of the threads of MLX's streams, and would wait for them for ever. The
  // old scheduler cannot be destroyed without them; a new one starts a thread when it needs one.
  m.def("restart_streams", [] { new (&mx::scheduler::scheduler()) mx::scheduler::Scheduler(); });
  m.def("thread_count", thread_count);
  m.def("set_thread_count", set_thread_count);
  // A Python array is a mutable handle on an immutable value. These three see the value.
  m.def("alias", [](const mx::array& a) { return a; });
  m.def("value_id", [](const mx::array& a) { return a.id(); });
  m.def("is_traced", [](const mx::array& a) { return a.is_tracer(); });
  // MLX has no public query for this, but an array marked as a tracer says so only inside one.
  m.def("in_transform", [] {
    mx::array probe(mx::Shape{}, mx::bool_, nullptr, {});
    probe.set_tracer(true);
    return probe.is_tracer();
  });
  bind_geometry(m);
  bind_kernels(m);
}
