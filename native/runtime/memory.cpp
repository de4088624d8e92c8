#include "runtime/memory.h"

#include <sys/mman.h>

#include <memory>
#include <new>

namespace lattice {

constexpr std::align_val_t kCacheLine{64};

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (uintptr_t(data) + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (uintptr_t(data) + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Buffer::Buffer(int64_t bytes) : data_(::operator new(bytes, kCacheLine)) {
  advise_huge_pages(data_, bytes);
}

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
