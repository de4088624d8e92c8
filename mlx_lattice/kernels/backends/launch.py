"""Turns a file of ``metal/`` into a launch of ``mx.fast.metal_kernel``."""

import math
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import mlx.core as mx

type Outputs = Mapping[str, tuple[tuple[int, ...], mx.Dtype]]
type Grid = tuple[int, int, int]

# MLX puts a smaller input in the constant address space, which is another variant to compile, and
# binds an empty one to nothing.
_LEAST_ELEMENTS = 8


def source(name: str) -> str:
    return files("mlx_lattice.metal").joinpath(name).read_text("ascii")


@cache
def compiled(
    name: str,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    sizes: tuple[str, ...],
    atomic: bool,
) -> Any:
    # Sizes travel in a buffer, not in the template: a new row count must not mean a new
    # compilation.
    locals_ = "".join(f"const int {size} = sizes[{i}]; " for i, size in enumerate(sizes))
    return mx.fast.metal_kernel(
        name=f"lattice_{name}",
        input_names=[*inputs, "sizes"],
        output_names=list(outputs),
        source=locals_ + source(f"{name}.metal"),
        header=source("common.h"),
        atomic_outputs=atomic,
    )


def _padded(array: mx.array) -> mx.array:
    if array.size >= _LEAST_ELEMENTS:
        return array
    return mx.concatenate([array.reshape(-1), mx.zeros(_LEAST_ELEMENTS - array.size, array.dtype)])


def per_element(rows: int, columns: int) -> tuple[Grid, Grid]:
    """A thread per element, with neighbouring threads on neighbouring columns."""
    across = min(max(columns, 1), 32)
    return (columns, rows, 1), (across, 128 // across, 1)


def launch(
    name: str,
    dtype: mx.Dtype,
    inputs: Mapping[str, mx.array],
    sizes: Mapping[str, int],
    outputs: Outputs,
    shape: tuple[Grid, Grid],
    *,
    zeroed: bool = False,
    atomic: bool = False,
) -> list[mx.array]:
    """Run ``name.metal`` with ``T = dtype`` on ``shape``, a grid of threads and a threadgroup."""
    grid, threadgroup = shape
    if math.prod(grid) == 0 or any(math.prod(extent) == 0 for extent, _ in outputs.values()):
        return [mx.zeros(extent, kind) for extent, kind in outputs.values()]
    numbers = mx.array([*map(int, sizes.values()), *[0] * _LEAST_ELEMENTS], mx.int32)
    results: list[mx.array] = compiled(name, tuple(inputs), tuple(outputs), tuple(sizes), atomic)(
        inputs=[*map(_padded, inputs.values()), numbers],
        template=[("T", dtype)],
        output_shapes=[extent for extent, _ in outputs.values()],
        output_dtypes=[kind for _, kind in outputs.values()],
        grid=grid,
        threadgroup=threadgroup,
        init_value=0 if zeroed else None,
        stream=mx.gpu if mx.metal.is_available() else None,
    )
    return results
