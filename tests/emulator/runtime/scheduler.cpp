// Runs one launch, with a fiber per GPU thread.
//
// Arguments: the grid and the threadgroup (three numbers each), then KIND:BYTES:NAME per buffer.
// Inputs are read from standard input and outputs written to standard output, in that order.
// With EMULATOR_COUNT set, the counters follow on standard error. If it is more than 1, about one
// threadgroup in so many runs, and there is no output.
//
// Each SIMD-group runs alone, as far as it can, to the next threadgroup barrier. Its lanes run one
// after another to the next SIMD call, where they exchange values.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "abi.h"
#include "emulator.h"

Moment now;

namespace {

constexpr int kMostThreads = 1024, kLanes = 32;
constexpr size_t kStackBytes = (32 << 10) + 64;

enum class State { ready, exchanging, multiplying, at_barrier, done };

struct Fiber {
  jmp_buf resume;
  bool started;
  EmuThread self;
  State state;
  int line, argument;
  unsigned char value[16];
  float* fragments;
};

alignas(64) char stacks[kMostThreads][kStackBytes];
Fiber fibers[kMostThreads];
jmp_buf scheduler;
EmuExchange exchange;
unsigned long buffers[31];

void suspend(State state, int line, int argument) {
  Fiber& fiber = fibers[now.thread];
  fiber.state = state, fiber.line = line, fiber.argument = argument;
  if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {  // once per threadgroup
    emu_entry(buffers, &fibers[now.thread].self);
    suspend(State::done, 0, 0);
  }
}

// A context is only used to reach a new stack: switching by longjmp needs no system call.
__attribute__((noinline)) void run_fiber(int thread) {
  now.thread = thread;
  if (_setjmp(scheduler)) return;
  if (fibers[thread].started) _longjmp(fibers[thread].resume, 1);
  fibers[thread].started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread], context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

// Where a lane's two neighbouring elements lie in an 8 x 8 matrix. Metal's specification leaves
// this open; it is the layout that MLX's own GEMM relies on.
int element_of(int lane) {
  const int row = (lane >> 2 & 4) | (lane >> 1 & 3), column = (lane >> 1 & 4) | (lane & 1) << 1;
  return 8 * row + column;
}

void multiply(Fiber* lanes) {
  float matrices[3][64];
  for (int lane = 0; lane < kLanes; ++lane)
    for (int m = 0; m < 3; ++m)
      memcpy(matrices[m] + element_of(lane), lanes[lane].fragments + 2 * m, 2 * sizeof(float));
  auto& [left, right, sums] = matrices;
  for (int row = 0; row < 8; ++row)
    for (int k = 0; k < 8; ++k)
      for (int column = 0; column < 8; ++column)
        sums[8 * row + column] += left[8 * row + k] * right[8 * k + column];
  for (int lane = 0; lane < kLanes; ++lane)
    memcpy(lanes[lane].fragments + 4, sums + element_of(lane), 2 * sizeof(float));
  ++counters.matrix_ops;
}

void run_simdgroup(int first, int lanes) {
  for (;;) {
    for (int lane = 0; lane < lanes; ++lane)
      if (fibers[first + lane].state == State::ready) run_fiber(first + lane);
    count_simdgroup_loads();
    const Fiber* leader = nullptr;
    bool multiplying = false;
    exchange.active = 0;
    for (int lane = 0; lane < lanes; ++lane) {
      Fiber& fiber = fibers[first + lane];
      if (fiber.state != State::exchanging && fiber.state != State::multiplying) continue;
      if (leader && fiber.line != leader->line)
        fail("divergent SIMD calls on lines " + std::to_string(leader->line) + " and " +
             std::to_string(fiber.line));
      multiplying = fiber.state == State::multiplying;
      leader = &fiber, fiber.state = State::ready;
      exchange.active |= 1u << lane;
      memcpy(exchange.lanes[lane], fiber.value, sizeof fiber.value);
    }
    if (!leader) return;
    if (multiplying && ~exchange.active) fail("divergent simdgroup_matrix call: lanes are missing");
    if (multiplying) multiply(fibers + first);
  }
}

void run_threadgroup(int threads) {
  reset_threadgroup_memory();
  for (;;) {
    for (int t = 0; t < threads; ++t) fibers[t].state = State::ready;
    for (int first = 0; first < threads; first += kLanes)
      run_simdgroup(first, std::min(kLanes, threads - first));
    for (int t = 1; t < threads; ++t)
      if (fibers[t].state != fibers[0].state || fibers[t].line != fibers[0].line)
        fail("divergent barrier on line " +
             std::to_string(std::max(fibers[t].line, fibers[0].line)));
    if (fibers[0].state == State::done) return;
    ++now.barriers;
    for (int space = 0; space < 2; ++space) now.fences[space] += fibers[0].argument >> space & 1;
  }
}

// As in Metal, the grid counts threads and the threadgroups at its edges are smaller.
void run_grid(const unsigned* grid, const unsigned* size, uint64_t one_in) {
  uint64_t number = 0;
  for (unsigned gz = 0; gz < grid[2]; gz += size[2])
    for (unsigned gy = 0; gy < grid[1]; gy += size[1])
      for (unsigned gx = 0; gx < grid[0]; gx += size[0]) {
        if (number++ * 0x9e3779b97f4a7c15 > UINT64_MAX / one_in) continue;  // evenly spread
        unsigned threads = 0;
        for (unsigned z = gz; z < std::min(gz + size[2], grid[2]); ++z)
          for (unsigned y = gy; y < std::min(gy + size[1], grid[1]); ++y)
            for (unsigned x = gx; x < std::min(gx + size[0], grid[0]); ++x, ++threads)
              fibers[threads].self = {
                  {x, y, z}, {gx / size[0], gy / size[1], gz / size[2]}, threads};
        ++now.group;
        run_threadgroup(threads);
      }
}

}  // namespace

void fail(const std::string& what) {
  fprintf(stderr, "%s (threadgroup %d, thread %d)\n", what.c_str(), now.group, now.thread);
  _exit(1);
}

bool on_fiber_stack(const void* address) {
  return address >= stacks && address < stacks + kMostThreads;
}

extern "C" {

const EmuExchange* emu_exchange(const void* value, int bytes, int line) {
  memcpy(fibers[now.thread].value, value, bytes);
  suspend(State::exchanging, line, 0);
  return &exchange;
}

void emu_multiply(float* fragments, int line) {
  fibers[now.thread].fragments = fragments;
  suspend(State::multiplying, line, 0);
}

void emu_barrier(int fences, int line) { suspend(State::at_barrier, line, fences); }

unsigned emu_lane() { return now.thread % kLanes; }
}

int main(int argc, char** argv) {
  unsigned shape[6];
  for (int i = 0; i < 6; ++i)
    if ((shape[i] = atoi(argv[1 + i])) == 0) fail("empty launch");
  if (shape[3] * shape[4] * shape[5] > kMostThreads)
    fail("more than 1024 threads in a threadgroup");
  if (argc - 7 > 31) fail("more than 31 buffers");
  std::vector<std::pair<char*, uint64_t>> outputs;
  for (int i = 7; i < argc; ++i) {
    char* name;
    const Kind kind = Kind(argv[i][0]);
    const uint64_t bytes = strtoull(argv[i] + 2, &name, 10);
    char* data = add_buffer(kind, bytes, name + 1);
    buffers[i - 7] = reinterpret_cast<unsigned long>(data);
    if (!is_input(kind))
      outputs.emplace_back(data, bytes);
    else if (fread(data, 1, bytes, stdin) != bytes)
      fail("short input");
  }
  counters.enabled = getenv("EMULATOR_COUNT");
  const int one_in = counters.enabled ? atoi(getenv("EMULATOR_COUNT")) : 1;
  run_grid(shape, shape + 3, one_in);
  if (one_in == 1) check_outputs_written();
  if (counters.enabled) print_counters();
  if (one_in > 1) return 0;
  for (const auto& [data, bytes] : outputs) fwrite(data, 1, bytes, stdout);
}
