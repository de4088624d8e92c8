#include "runtime/pool.h"

#include <chrono>
#include <numeric>
#include <stdexcept>
#include <thread>
#include <vector>

#include "check/check.h"
#include "runtime/interrupt.h"

using namespace lattice;

// Concurrent callers, nested calls, sleeping workers and exceptions, with plain writes to race on.
void check_pool() {
  std::vector<int> faults(4);
  std::vector<std::thread> callers;
  for (int& fault : faults)
    callers.emplace_back([&fault] {
      for (int round = 0; round < 200; ++round) {
        std::vector<int> visits(round * 4);
        parallel_tasks(
            round, [&](int64_t i) { parallel_tasks(4, [&](int64_t j) { ++visits[4 * i + j]; }); });
        fault += visits != std::vector<int>(round * 4, 1);
        try {
          parallel_tasks(9, [](int64_t i) {
            if (i % 2) throw std::runtime_error("odd");
          });
          ++fault;
        } catch (const std::runtime_error&) {
        }
        if (round % 20 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
      }
    });
  for (std::thread& caller : callers) caller.join();
  CHECK(std::accumulate(faults.begin(), faults.end(), 0) == 0);

  bool ended = false;
  try {
    const Interruptible interruptible([] { return true; });
    parallel_tasks(8, [](int64_t) {
      for (;; std::this_thread::yield()) check_interrupt();
    });
  } catch (const Interrupted&) {
    ended = true;
  }
  CHECK(ended);
}
