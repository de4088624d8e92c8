// Shared by the scheduler and the memory checker.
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

enum class Kind : char { input = 'i', output = 'o', zeroed = 'z', shared = 's' };

char* add_buffer(Kind kind, uint64_t bytes, const std::string& name);
void reset_threadgroup_memory();
void check_outputs_written();
