#include "runtime/memory.h"

#include <memory>
#include <new>

namespace lattice {

constexpr std::align_val_t kCacheLine{64};

Buffer::Buffer(int64_t bytes) : data_(::operator new(bytes, kCacheLine)) {}

Buffer::~Buffer() { ::operator delete(data_, kCacheLine); }

float* scratch(int64_t floats) {
  thread_local std::unique_ptr<Buffer> space;
  thread_local int64_t capacity = -1;
  if (floats > capacity) {
    space = std::make_unique<Buffer>(floats * sizeof(float));
    capacity = floats;
  }
  return space->as<float>();
}

}  // namespace lattice
