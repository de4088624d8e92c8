// The one place where instruction sets are chosen.
#include <vector>

#include "kernels/api.h"

namespace lattice {

extern const KernelSet kernels_avx512, kernels_avx2, kernels_neon, kernels_baseline;

const KernelSet* supported_kernels(int rank) {
  static const std::vector<const KernelSet*> sets = [] {
    std::vector<const KernelSet*> found;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
        found.push_back(&kernels_avx512);
      found.push_back(&kernels_avx2);
    }
#elif defined(__aarch64__)
    found.push_back(&kernels_neon);
#endif
    found.push_back(&kernels_baseline);
    return found;
  }();
  return rank < static_cast<int>(sets.size()) ? sets[rank] : nullptr;
}

}  // namespace lattice
