// Compiled once per instruction set, with -DLATTICE_ISA=name and that set's flags.
//
// The headers below keep everything in an unnamed namespace and use no standard containers: an
// inline function shared with another copy could hand its wide instructions to an older CPU.
#include "kernels/activation.h"
#include "kernels/adam.h"
#include "kernels/attention.h"
#include "kernels/attention_gradient.h"
#include "kernels/channel.h"
#include "kernels/event.h"
#include "kernels/gather.h"
#include "kernels/gemm.h"
#include "kernels/norm.h"
#include "kernels/outer.h"
#include "kernels/plasticity.h"
#include "kernels/random.h"
#include "kernels/rowwise.h"
#include "kernels/segment.h"

#define LATTICE_DEFINE_SET(isa)                               \
  extern const KernelSet kernels_##isa = {#isa,               \
                                          gather_rows,        \
                                          join_rows,          \
                                          segment_sum,        \
                                          segment_max,        \
                                          segment_route,      \
                                          sampled_dot,        \
                                          gather_gemm,        \
                                          gather_outer,       \
                                          finish,             \
                                          affine,             \
                                          channel_sums,       \
                                          normalize,          \
                                          normalize_gradient, \
                                          event_product,      \
                                          random_product,     \
                                          event_update,       \
                                          attention,          \
                                          attention_gradient, \
                                          activate,           \
                                          dropout,            \
                                          row_norm,           \
                                          row_norm_gradient,  \
                                          softmax,            \
                                          cross_entropy,      \
                                          adam_step,          \
                                          multiply_add};
#define LATTICE_EXPAND(isa) LATTICE_DEFINE_SET(isa)

namespace lattice {
LATTICE_EXPAND(LATTICE_ISA)
}
