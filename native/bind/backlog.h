// MLX allocates a kernel's results when it queues the kernel, and queues up to a hundred ahead.
// Staying one large kernel ahead instead lets each reuse memory that was just freed, and is warm.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace lattice {

class Backlog {
 public:
  static constexpr size_t kLarge = 1 << 20;  // bytes of result

  // Waits until at most one kernel is unfinished. It gives up if none is
  // running, because the stream may be waiting for work that this thread has yet to submit.
  void wait() {
    std::unique_lock locked(lock_);
    while (!changed_.wait_for(locked, std::chrono::milliseconds(2), [&] { return queued_ < 2; }))
      if (!running_) break;
  }

  void add() { change(1, 0); }

  // Lives while a kernel that was added runs. The backlog is null for any other.
  class Turn {
   public:
    explicit Turn(Backlog* backlog) : backlog_(backlog) {
      if (backlog_) backlog_->change(0, 1);
    }
    ~Turn() {
      if (backlog_) backlog_->change(-1, -1), backlog_->changed_.notify_one();
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    Backlog* const backlog_;
  };

 private:
  void change(int queued, int running) {
    const std::lock_guard locked(lock_);
    queued_ += queued, running_ += running;
  }

  std::mutex lock_;
  std::condition_variable changed_;
  int queued_ = 0, running_ = 0;
};

}  // namespace lattice
