"""MLX's own GEMM, from the installed wheel's headers, as the yardstick for the counters."""

import re
from pathlib import Path

import mlx.core as mx

from . import Emulator, launching
from .toolchain import Toolchain, clang

_INCLUDE = Path(mx.__file__).with_name("include")
INCLUDES = [f"-I{folder}" for folder in (Path(__file__).with_name("steel_support"), _INCLUDE)]

# The tile that MLX takes for large products: 64 x 64 x 16, on two by two SIMD-groups.
_SOURCE = """
using Gemm = mlx::steel::GEMMKernel<T, T, 64, 64, 16, 2, 2, false, true, true, true>;
threadgroup T left[Gemm::tgp_mem_size_a];
threadgroup T right[Gemm::tgp_mem_size_b];
const mlx::steel::GEMMParams params{M, N, K, K, K, N, N / 64, M / 64, 0, 0, 0, 0, K / 16, 1};
Gemm::run(x, weight, out, &params, left, right, thread_index_in_simdgroup,
          simdgroup_index_in_threadgroup, threadgroup_position_in_grid, uint3{});
"""


def _header():
    """Steel's top header, without the comments and the attributes that only Metal can read."""
    text = (_INCLUDE / "mlx/backend/metal/kernels/steel/gemm/gemm.h").read_text("utf-8")
    return '#include "prelude.h"\n' + re.sub(r"//.*|\[\[.*?\]\]", "", text) + "\n"


def steel_linear(x, weight):
    """``x @ weight.T`` and its counters, for sizes that are multiples of 64. It needs clang."""
    emulator = Emulator(Toolchain(clang(), flags=("-std=c++17", *INCLUDES)), count=True)
    (rows, inputs), outputs = x.shape, weight.shape[0]
    (out,) = emulator("steel", ["x", "weight"], ["out"], _SOURCE, header=_header())(
        inputs=[x, weight],
        template=[("T", x.dtype), ("M", rows), ("N", outputs), ("K", inputs)],
        output_shapes=[(rows, outputs)],
        output_dtypes=[x.dtype],
        grid=(128 * outputs // 64, rows // 64, 1),
        threadgroup=(128, 1, 1),
    )
    return out, emulator.counts[0][1]


def steel_text(dtype):
    """The program that MLX takes where the tile divides the sizes, which it reads from a buffer."""
    body = "const int M = sizes[0], N = sizes[1], K = sizes[2];" + _SOURCE
    text_of = launching(lambda launch: launch.text)
    x = mx.zeros((64, 64), dtype)
    return text_of("steel", ["x", "weight", "sizes"], ["out"], body, header=_header())(
        inputs=[x, x, mx.array([64] * 3)],
        template=[("T", dtype)],
        output_shapes=[x.shape],
        output_dtypes=[dtype],
        grid=(128, 1, 1),
        threadgroup=(128, 1, 1),
    )
