// Lets a long call be given up, on Ctrl-C for one.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

#include "runtime/pool.h"

namespace lattice {

struct Interrupted : std::exception {};

// While one lives, its thread calls `asked` now and then from check_interrupt. Once that returns
// true, check_interrupt throws in this thread and in those that work for it.
class Interruptible {
 public:
  explicit Interruptible(bool (*asked)()) : asked_(asked), outer_(current) { current = this; }
  ~Interruptible() { current = outer_; }
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;

  bool poll();
  bool raised() const { return raised_; }

  static thread_local Interruptible* current;

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr auto kPeriod = std::chrono::milliseconds(100);

  bool (*const asked_)();
  Interruptible* const outer_;
  const std::thread::id owner_ = std::this_thread::get_id();
  Clock::time_point next_ = Clock::now() + kPeriod;
  std::atomic<bool> raised_{false};
};

// A loop over rows that is not the pool's checks once in so many.
constexpr int64_t kInterruptStep = 1 << 16;

}  // namespace lattice
