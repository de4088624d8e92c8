// Uninitialized, cache-line aligned working memory.
#pragma once

#include <cstdint>

namespace lattice {

// Fresh memory costs a fault per page, which for a streaming kernel is more than the work itself.
void advise_huge_pages(void* data, int64_t bytes);

class Buffer {
 public:
  explicit Buffer(int64_t bytes);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  template <class T>
  __attribute__((always_inline)) T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_;
};

// This thread's tile space, valid until its next call.
float* scratch(int64_t floats);

}  // namespace lattice
