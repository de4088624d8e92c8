// Counts what a launch asks of the hardware.
//
// Bytes are those that threads request, with no credit for caches or for lanes that share an
// address. The lanes of a SIMD-group issue a load together, so the n-th time that each of them
// passes one load instruction counts as one load, which touches some number of cache lines.
#include <algorithm>
#include <cstdio>
#include <unordered_map>
#include <vector>

#include "emulator.h"

Counters counters;

namespace {

constexpr uint64_t kCacheLine = 128;

struct Instruction {
  unsigned passes[32] = {};
  std::vector<std::pair<unsigned, uint64_t>> lines;  // the pass, and a line that it touched
};

std::unordered_map<const void*, Instruction> instructions;
std::vector<Instruction*> pending;

}  // namespace

void count_access(Space space, bool write, const void* address, uint64_t bytes,
                  const void* instruction) {
  counters.bytes[int(space)][write] += bytes;
  if (space != Space::device || write) return;
  Instruction& load = instructions[instruction];
  if (load.lines.empty()) pending.push_back(&load);
  const unsigned pass = load.passes[now.thread % 32]++;
  const uint64_t first = uint64_t(address), last = first + bytes - 1;
  for (uint64_t line = first / kCacheLine; line <= last / kCacheLine; ++line)
    if (load.lines.empty() || load.lines.back() != std::pair{pass, line})
      load.lines.emplace_back(pass, line);
}

void count_simdgroup_loads() {
  for (Instruction* load : pending) {
    auto& lines = load->lines;
    std::sort(lines.begin(), lines.end());
    counters.loads += lines.back().first + 1;
    counters.cache_lines += std::unique(lines.begin(), lines.end()) - lines.begin();
    lines.clear();
    std::fill_n(load->passes, 32, 0);
  }
  pending.clear();
}

void print_counters() {
  const auto& bytes = counters.bytes;
  const std::pair<const char*, uint64_t> named[] = {
      {"device_bytes_read", bytes[int(Space::device)][0]},
      {"device_bytes_written", bytes[int(Space::device)][1]},
      {"constant_bytes_read", bytes[int(Space::constant)][0]},
      {"threadgroup_bytes_read", bytes[int(Space::threadgroup)][0]},
      {"threadgroup_bytes_written", bytes[int(Space::threadgroup)][1]},
      {"simdgroup_loads", counters.loads},
      {"cache_lines", counters.cache_lines},
      {"barriers", now.barriers},
      {"matrix_ops", counters.matrix_ops},
      {"threadgroups", now.group + 1},
  };
  for (const auto& [name, count] : named) fprintf(stderr, "%s %lu\n", name, count);
}
