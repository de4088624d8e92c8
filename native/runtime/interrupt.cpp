#include "runtime/interrupt.h"

namespace lattice {

thread_local Interruptible* Interruptible::current = nullptr;

bool Interruptible::poll() {
  if (!raised_ && std::this_thread::get_id() == owner_ && Clock::now() >= next_) {
    raised_ = asked_();
    next_ = Clock::now() + kPeriod;
  }
  return raised_;
}

void check_interrupt() {
  if (Interruptible::current && Interruptible::current->poll()) throw Interrupted();
}

}  // namespace lattice
