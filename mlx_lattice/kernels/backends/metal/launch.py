"""Turns a file of ``metal/`` into a launch of ``mx.fast.metal_kernel``."""

import math
import re
from collections.abc import Mapping
from ctypes import c_float, c_int32
from functools import cache
from importlib.resources import files
from typing import Any

import mlx.core as mx

from ...values import CONSTANTS, cached_constant

type Outputs = Mapping[str, tuple[tuple[int, ...], mx.Dtype]]
type Grid = tuple[int, int, int]
type Constants = tuple[tuple[str, int], ...]

# MLX puts a smaller input in the constant address space, which is another variant to compile, and
# binds an empty one to nothing.
_LEAST_ELEMENTS = 8
# MLX reuses a freed buffer that is too large by less than this. Above the upper bound, the spare
# room of a size class would cost more than a new buffer does.
_SLACK_BYTES, _MOST_ROUNDED_BYTES = 2**15, 2**28
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)

# For a buffer that a launch does not read.
UNUSED_ROWS, UNUSED_FLOATS = mx.array([0] * _LEAST_ELEMENTS), mx.array([0.0] * _LEAST_ELEMENTS)
CONSTANTS.extend([UNUSED_FLOATS, UNUSED_ROWS])


def source(name: str) -> str:
    return files("mlx_lattice.metal").joinpath(name).read_text("ascii")


@cache
def compiled(
    name: str,
    constants: Constants,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    sizes: tuple[str, ...],
    atomic: bool,
) -> Any:
    body = source(f"{name}.metal")
    header = [f"#define {constant} {value}" for constant, value in constants]
    header += map(source, ["common.h", *_INCLUDE.findall(body)])
    # Sizes travel in a buffer, not in the source: a new row count must not mean a new compilation.
    known = {constant.lower() for constant, _ in constants}
    locals_ = "".join(
        f"const int {size} = {size.upper() if size in known else f'sizes[{i}]'}; "
        for i, size in enumerate(sizes)
    )
    return mx.fast.metal_kernel(
        name="_".join(["lattice", name, *(str(value) for _, value in constants)]),
        input_names=[*inputs, "sizes"],
        output_names=list(outputs),
        source=locals_ + _INCLUDE.sub("", body),
        header="\n".join(header),
        atomic_outputs=atomic,
    )


def _padded(array: mx.array) -> mx.array:
    filler = mx.array([0] * (_LEAST_ELEMENTS - array.size), array.dtype)
    return mx.concatenate([array.reshape(-1), filler])


@cached_constant
def _numbers(*sizes: int) -> mx.array:
    return mx.array(list(map(int, sizes)), mx.int32)


def float_bits(value: float) -> int:
    """A float32 as one of a launch's sizes, which the kernel reads with ``as_type<float>``."""
    return c_int32.from_buffer(c_float(value)).value


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def per_element(rows: int, columns: int) -> tuple[Grid, Grid]:
    """A thread per element, with neighbouring threads on neighbouring columns."""
    across = min(max(columns, 1), 32)
    return (columns, rows, 1), (across, 128 // across, 1)


def per_four(rows: int, columns: int) -> tuple[Grid, Grid]:
    """A thread per four neighbouring elements of a row."""
    return per_element(rows, blocks(columns, 4))


def _roomy(extent: tuple[int, ...], kind: mx.Dtype) -> tuple[int, ...]:
    """The shape to allocate. Row counts never repeat, so sizes are rounded to four an octave."""
    count = math.prod(extent)
    if not _SLACK_BYTES < count * kind.size <= _MOST_ROUNDED_BYTES:
        return extent
    step = 1 << (count.bit_length() - 3)
    return (blocks(count, step) * step,)


def launch(
    name: str,
    dtype: mx.Dtype,
    inputs: Mapping[str, mx.array],
    sizes: Mapping[str, int],
    outputs: Outputs,
    shape: tuple[Grid, Grid],
    *,
    constants: Constants = (),
    zeroed: bool = False,
    atomic: bool = False,
) -> list[mx.array]:
    """Run ``name.metal`` with ``T = dtype`` on ``shape``, a grid of threads and a threadgroup."""
    (grid, threadgroup), (extents, kinds) = shape, zip(*outputs.values())
    if 0 in grid or not all(map(math.prod, extents)):
        return [mx.zeros(extent, kind) for extent, kind in outputs.values()]
    buffers = [a if a.size >= _LEAST_ELEMENTS else _padded(a) for a in inputs.values()]
    kernel = compiled(name, constants, tuple(inputs), tuple(outputs), tuple(sizes), atomic)
    results: list[mx.array] = kernel(
        inputs=[*buffers, _numbers(*sizes.values())],
        template=[("T", dtype)],
        output_shapes=list(map(_roomy, extents, kinds)),
        output_dtypes=kinds,
        grid=grid,
        threadgroup=threadgroup,
        init_value=0 if zeroed else None,
        stream=mx.gpu if mx.metal.is_available() else None,
    )
    return [
        result if result.shape == extent else mx.as_strided(result, extent)
        for result, extent in zip(results, extents)
    ]
