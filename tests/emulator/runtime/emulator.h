// Shared by the scheduler, the memory checker and the counters.
#pragma once

#include <cstdint>
#include <string>

// The running GPU thread, and how many barriers its threadgroup has passed.
struct Moment {
  int group = -1, thread = -1;
  unsigned barriers = 0;
  unsigned fences[2] = {};  // barriers that also ordered device and threadgroup memory
};
extern Moment now;

[[noreturn]] void fail(const std::string& what);
bool on_fiber_stack(const void* address);

enum class Kind : char { input = 'i', constant = 'c', output = 'o', zeroed = 'z', shared = 's' };

inline bool is_input(Kind kind) { return kind == Kind::input || kind == Kind::constant; }

char* add_buffer(Kind kind, uint64_t bytes, const std::string& name);
void reset_threadgroup_memory();
void check_outputs_written();

enum class Space { device, constant, threadgroup };

struct Counters {
  bool enabled = false;
  uint64_t bytes[3][2] = {};  // by address space: read, written
  uint64_t loads = 0, cache_lines = 0, matrix_ops = 0;
};
extern Counters counters;

void count_access(Space space, bool write, const void* address, uint64_t bytes,
                  const void* instruction);
void count_simdgroup_loads();  // when the lanes of a SIMD-group are in step again
void print_counters();
