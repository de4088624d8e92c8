#include "runtime/pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "runtime/interrupt.h"

namespace lattice {
namespace {

// Long enough to bridge the gap between two layers, short enough to go unnoticed when idle.
constexpr auto kSpinTime = std::chrono::microseconds(200);

thread_local bool is_helping = false;  // with a job that a crew shares

struct Job {
  int64_t count;
  void (*task)(void*, int64_t);
  void* context;
  int helpers;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};
  Interruptible* interruptible = Interruptible::current;

  void work() {
    Interruptible* const own = std::exchange(Interruptible::current, interruptible);
    try {
      for (int64_t i; (i = next.fetch_add(1)) < count;) check_interrupt(), task(context, i);
    } catch (...) {
      next = count;
      if (!failed.exchange(true)) error = std::current_exception();
    }
    Interruptible::current = own;
  }
};

class Pool {
 public:
  bool try_run(Job& job) {
    if (busy_.exchange(true)) return false;
    hire(job.helpers);
    job_ = &job;
    ++generation_;
    if (sleepers_ > 0) {
      std::lock_guard lock(mutex_);
      wake_.notify_all();
    }
    is_helping = true;
    job.work();
    is_helping = false;
    // The job lives on this stack: withdraw it, then wait for those who saw it.
    job_ = nullptr;
    for (; working_ > 0; std::this_thread::yield())
      if (job.interruptible) job.interruptible->poll();
    busy_ = false;
    return true;
  }

 private:
  void hire(int helpers) {
    try {
      for (; hired_ < helpers; ++hired_) std::thread(&Pool::serve, this, hired_).detach();
    } catch (const std::system_error&) {
      // The process may start no more threads; those it has do the work.
    }
  }

  void serve(int rank) {
    is_helping = true;
    for (uint64_t seen = 0;;) {
      wait_past(seen);
      seen = generation_;
      ++working_;
      if (Job* job = job_; job && rank < job->helpers) job->work();
      --working_;
    }
  }

  void wait_past(uint64_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (generation_ != seen) return;
      std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, [&] { return generation_ != seen; });
    --sleepers_;
  }

  std::atomic<bool> busy_{false};
  std::atomic<Job*> job_{nullptr};
  std::atomic<uint64_t> generation_{0};
  std::atomic<int> working_{0}, sleepers_{0};
  int hired_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

std::atomic<int> threads{1};
std::atomic<bool> timing;
std::atomic<int64_t> shared_nanoseconds;

// The parallel share, in Amdahl's sense, that gives the gain of eight threads on equal tasks.
double divisible_share(int64_t tasks) {
  constexpr int kThreads = 8;
  const int64_t rounds = (tasks + kThreads - 1) / kThreads;
  return (1 - double(rounds) / tasks) * kThreads / (kThreads - 1);
}

// A second crew serves a second caller, so that a long job of a loader never leaves a network
// with one thread. Never destroyed, since detached workers outlive static destructors. A forked
// child has none of the workers and perhaps a held mutex, so it starts afresh.
Pool* crews = [] {
  pthread_atfork(nullptr, nullptr, [] { crews = new Pool[2]; });
  return new Pool[2];
}();

bool try_crews(Job& job) { return !is_helping && (crews[0].try_run(job) || crews[1].try_run(job)); }

}  // namespace

int thread_count() { return threads; }

void set_thread_count(int count) { threads = count < 1 ? 1 : count; }

void start_timing_tasks() {
  shared_nanoseconds = 0;
  timing = true;
}

double stop_timing_tasks() {
  timing = false;
  return 1e-9 * shared_nanoseconds;
}

void run_tasks(int64_t count, void (*task)(void*, int64_t), void* context) {
  using Clock = std::chrono::steady_clock;
  const auto start = timing && count > 1 ? Clock::now() : Clock::time_point{};
  Job job{count, task, context, threads - 1};
  if (count < 2 || job.helpers == 0 || !try_crews(job)) job.work();
  if (start != Clock::time_point{}) {
    const double shared = divisible_share(count);
    shared_nanoseconds += int64_t(shared * std::chrono::nanoseconds(Clock::now() - start).count());
  }
  if (Interruptible::current && Interruptible::current->raised()) throw Interrupted();
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace lattice
