// The one thread pool. Callers split work by its size alone, never by the thread count, so that
// sums keep their order on every machine.
#pragma once

#include <cstdint>

namespace lattice {

int thread_count();
void set_thread_count(int threads);

// Runs task(context, 0 .. count-1) and rethrows the first exception. Two callers at once get
// helpers. A third, and a nested call, do their own work, so no call ever waits for another.
void run_tasks(int64_t count, void (*task)(void*, int64_t), void* context);

// For benchmarks. The second gives the seconds that tasks took since the first, less what eight
// threads could not have shared for want of tasks.
void start_timing_tasks();
double stop_timing_tasks();

// Throws if the running call is to be given up; see interrupt.h. The pool checks between tasks.
void check_interrupt();

template <class F>
void parallel_tasks(int64_t count, F task) {
  run_tasks(count, [](void* f, int64_t i) { (*static_cast<F*>(f))(i); }, &task);
}

// Calls body(begin, end) for consecutive ranges of `grain` items.
template <class F>
void parallel_ranges(int64_t count, int64_t grain, F body) {
  parallel_tasks((count + grain - 1) / grain, [&](int64_t i) {
    const int64_t begin = i * grain;
    body(begin, begin + grain < count ? begin + grain : count);
  });
}

}  // namespace lattice
