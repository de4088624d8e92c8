// What a kernel, compiled against the stand-in metal_stdlib, asks of the emulator.
#pragma once

// Where one GPU thread stands in its launch.
struct EmuThread {
  unsigned in_grid[3], group[3], index;
};

// What each lane of a SIMD-group brought to one call.
struct EmuExchange {
  unsigned active;
  alignas(16) unsigned char lanes[32][16];
};

extern "C" {
void emu_entry(const unsigned long* buffers, const EmuThread* self);

// Waits for the rest of the SIMD-group. `line` tells calls apart.
const EmuExchange* emu_exchange(const void* value, int bytes, int line);
// Adds left times right to the sums; `fragments` is this lane's two elements of those three.
void emu_multiply(float* fragments, int line);
void emu_barrier(int fences, int line);
unsigned emu_lane();
unsigned long emu_threadgroup_memory(int variable, unsigned long bytes);
void emu_atomic_access(unsigned long address);
}
