#include "check/check.h"
#include "runtime/pool.h"

namespace lattice {
extern const KernelSet kernels_wide;
}

int main() {
  lattice::set_thread_count(3);
  check_pool();
  check_geometry();
  check_octree();
  check_features();
  for (int rank = 0; const lattice::KernelSet* set = lattice::supported_kernels(rank); ++rank)
    check_kernels(*set);
#if defined(LATTICE_CHECK_WIDE)
  check_kernels(lattice::kernels_wide);
#endif
  std::printf("%ld comparisons hold\n", checks);
}
