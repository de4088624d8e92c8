// The memory checker. Kernels are compiled with -fsanitize=thread, which calls a hook before every
// access; this file answers in place of the real sanitizer. Each pair of bytes remembers its last
// writer and reader, so a race is found under any schedule, not only an unlucky one.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "abi.h"
#include "emulator.h"

extern "C" char __executable_start[], _end[];

namespace {

constexpr uint64_t kSpacing = uint64_t{1} << 32;  // so that a stray index lands in no other buffer
constexpr int kMostBuffers = 40, kGranule = 2;
constexpr int kNobody = -1, kSeveral = -2, kAtomics = -3;

struct Access {
  int group = kNobody, thread = kNobody;
  unsigned epoch = 0;

  // Whether it surely happened before what the running thread does at `current_epoch`.
  bool precedes(unsigned current_epoch) const {
    return group == kNobody ||
           (group == now.group && (thread == now.thread || epoch < current_epoch));
  }
};

struct History {
  Access write, read;
};

struct Buffer {
  char* data;
  uint64_t bytes;
  Kind kind;
  std::string name;
  std::vector<History> history;
};

char* const arena = static_cast<char*>(mmap(nullptr, kMostBuffers* kSpacing, PROT_NONE,
                                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
std::vector<Buffer> buffers;

enum class Use { read, write, atomic };

[[noreturn]] void report(const char* what, const Buffer& buffer, int64_t offset) {
  fail(std::string(what) + " at byte " + std::to_string(offset) + " of " + buffer.name + " (" +
       std::to_string(buffer.bytes) + " bytes)");
}

void record(History& history, Use use, const Buffer& buffer, int64_t offset) {
  const unsigned fence = now.fences[buffer.kind == Kind::shared];
  const bool written = history.write.group != kNobody;
  if (use != Use::write && !written && buffer.kind != Kind::zeroed)
    report("uninitialized read", buffer, offset);
  if (!history.write.precedes(fence) && !(use == Use::atomic && history.write.group == kAtomics))
    report("race with an earlier write", buffer, offset);
  if (use == Use::read) {
    Access read{now.group, now.thread, now.barriers};
    if (!history.read.precedes(now.barriers)) {
      read.thread = kSeveral;
      if (history.read.group != now.group) read.group = kSeveral;
    }
    history.read = read;
    return;
  }
  if (!history.read.precedes(now.barriers)) report("race with an earlier read", buffer, offset);
  history.write = {use == Use::atomic ? kAtomics : now.group, now.thread, fence};
}

void touch(const void* address, uint64_t bytes, Use use, const void* instruction) {
  const char* at = static_cast<const char*>(address);
  const uint64_t slot = uint64_t(at - arena) / kSpacing;
  if (slot >= buffers.size()) {
    if (on_fiber_stack(at) || (at >= __executable_start && at < _end)) return;
    fail("out-of-bounds access, far from any buffer");
  }
  Buffer& buffer = buffers[slot];
  const int64_t offset = at - buffer.data;
  if (offset < 0 || offset + bytes > buffer.bytes)
    report(use == Use::read ? "out-of-bounds read" : "out-of-bounds write", buffer, offset);
  if (counters.enabled) {
    const Space space = buffer.kind == Kind::shared     ? Space::threadgroup
                        : buffer.kind == Kind::constant ? Space::constant
                                                        : Space::device;
    count_access(space, use != Use::read, address, bytes, instruction);
  }
  if (is_input(buffer.kind)) {
    if (use != Use::read) report("write to an input", buffer, offset);
    return;
  }
  for (uint64_t i = offset; i < offset + bytes; i += kGranule)
    record(buffer.history[i / kGranule], use, buffer, i);
}

}  // namespace

char* add_buffer(Kind kind, uint64_t bytes, const std::string& name) {
  if (arena == MAP_FAILED || buffers.size() == kMostBuffers) fail("no room for " + name);
  char* data = arena + buffers.size() * kSpacing + kSpacing / 2;
  mprotect(data, bytes, PROT_READ | PROT_WRITE);
  memset(data, kind == Kind::zeroed ? 0 : 0xff, bytes);
  const uint64_t granules = is_input(kind) ? 0 : (bytes + kGranule - 1) / kGranule;
  buffers.push_back({data, bytes, kind, name, std::vector<History>(granules)});
  return data;
}

void reset_threadgroup_memory() {
  for (Buffer& buffer : buffers)
    if (buffer.kind == Kind::shared)
      std::fill(buffer.history.begin(), buffer.history.end(), History{});
}

// A large output has a size class, so up to a fifth of it is spare room at the end.
void check_outputs_written() {
  for (const Buffer& buffer : buffers) {
    if (buffer.kind != Kind::output) continue;
    const auto is_written = [&](uint64_t i) { return buffer.history[i].write.group != kNobody; };
    const uint64_t least = buffer.history.size() * (buffer.bytes > 32768 ? 0.8 : 1);
    uint64_t end = buffer.history.size();
    while (end > least && !is_written(end - 1)) --end;
    for (uint64_t i = 0; i < end; ++i)
      if (!is_written(i)) report("unwritten output", buffer, i * kGranule);
  }
}

extern "C" {

unsigned long emu_threadgroup_memory(int variable, unsigned long bytes) {
  static char* variables[kMostBuffers];
  static uint64_t total = 0;
  if (!variables[variable]) {
    if ((total += bytes) > 32768) fail("more than 32 KiB of threadgroup memory");
    variables[variable] =
        add_buffer(Kind::shared, bytes, "threadgroup array " + std::to_string(variable));
  }
  return reinterpret_cast<unsigned long>(variables[variable]);
}

#define TOUCH(address, bytes, use) touch(address, bytes, Use::use, __builtin_return_address(0))

void emu_atomic_access(unsigned long address) {
  TOUCH(reinterpret_cast<void*>(address), 4, atomic);
}

#define HOOKS(n)                                                \
  void __tsan_read##n(void* p) { TOUCH(p, n, read); }           \
  void __tsan_write##n(void* p) { TOUCH(p, n, write); }         \
  void __tsan_unaligned_read##n(void* p) { TOUCH(p, n, read); } \
  void __tsan_unaligned_write##n(void* p) { TOUCH(p, n, write); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)

void __tsan_read_range(void* p, uint64_t n) { TOUCH(p, n, read); }
void __tsan_write_range(void* p, uint64_t n) { TOUCH(p, n, write); }
void* __tsan_memset(void* to, int byte, uint64_t n) {
  TOUCH(to, n, write);
  return memset(to, byte, n);
}
void* __tsan_memcpy(void* to, const void* from, uint64_t n) {
  TOUCH(from, n, read), TOUCH(to, n, write);
  return memmove(to, from, n);
}
void* __tsan_memmove(void* to, const void* from, uint64_t n) { return __tsan_memcpy(to, from, n); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}

#define UNDEFINED(check, what) \
  void __ubsan_handle_##check##_abort() { fail(what); }
UNDEFINED(add_overflow, "signed overflow")
UNDEFINED(sub_overflow, "signed overflow")
UNDEFINED(mul_overflow, "signed overflow")
UNDEFINED(negate_overflow, "signed overflow")
UNDEFINED(divrem_overflow, "integer division by zero")
UNDEFINED(shift_out_of_bounds, "shift out of range")
UNDEFINED(out_of_bounds, "out-of-bounds index into a local array")
#if defined(__clang__) && __clang_major__ >= 17
// Clang rounds to bfloat through this function, which older support libraries lack. It is
// declared with the type that shares bfloat's register, because returning a bfloat would call
// it again.
_Float16 __truncsfbf2(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  const uint16_t rounded = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_bit_cast(_Float16, rounded);
}
#endif
}
