"""Matching a call to a graph's arguments."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import mlx.core as mx
import numpy as np

from ..core.compat.padding import capacity
from ..core.coordinates import Coordinates
from ..core.tensor import SparseTensor
from ..core.types import INT32_MAX, as_array, host
from ..kernels import alias
from .plan import DTYPES, PlanArgument, RuntimePlan, require
from .rules import is_sparse_input


def physical_coords(coordinates: Coordinates) -> mx.array:
    """A set's int32 coordinates on the finest grid; padding rows are 0."""

    coordinates.check_dimension(3, "an artifact")

    def build() -> mx.array:
        if len(coordinates) and (
            coordinates.stride != (1, 1, 1) or coordinates.rows.dtype != np.int32
        ):
            scale, low, high = (
                max(coordinates.stride),
                int(coordinates.rows.min()),
                int(coordinates.rows.max()),
            )
            if max(-low, high) * scale > INT32_MAX:
                exact = coordinates.rows.astype(np.float64) * (1, *coordinates.stride)
                require(
                    exact.min() >= -INT32_MAX - 1 and exact.max() <= INT32_MAX,
                    "a physical coordinate is outside the range of int32",
                )
        rows = np.zeros((capacity(coordinates), 4), np.int32)
        np.multiply(
            coordinates.rows,
            np.array((1, *coordinates.stride), np.int32),
            out=rows[: len(coordinates)],
            casting="unsafe",
        )
        return mx.array(rows)

    coords = alias(coordinates.cached("_physical", build))
    return coords


def input_groups(plan: RuntimePlan) -> Iterator[tuple[str, Sequence[PlanArgument]]]:
    """Each input's name, with its one argument or the three of a sparse input."""
    rest = plan.args
    while rest:
        name, count = rest[0].abi_name, 3 if is_sparse_input(rest[:3]) else 1
        if count == 3:
            name = "input" if name == "coords" else name.removesuffix("_coords")
        yield name, rest[:count]
        rest = rest[count:]


def _checked(arg: PlanArgument, value: Any) -> mx.array | SparseTensor:
    name, dtype = arg.abi_name, DTYPES[arg.type.dtype]
    if arg.type.kind == "sparse_tensor":
        fits = isinstance(value, SparseTensor) and (value.dimension, value.dtype) == (3, dtype)
        require(fits, f"{name!r} takes a SparseTensor of three dimensions and {dtype}")
        return cast(SparseTensor, value)
    require(
        not isinstance(value, SparseTensor), f"{name!r} takes a plain tensor, got a SparseTensor"
    )
    array = as_array(value, name)
    if dtype == mx.int32 != array.dtype and mx.issubdtype(array.dtype, mx.integer):
        whole = host(value, name)
        require(
            np.array_equal(whole.astype(np.int32), whole),
            f"{name!r} holds a value outside the range of int32",
        )
        array = mx.array(whole.astype(np.int32))
    require(
        array.dtype == dtype and arg.type.admits(array.shape),
        f"{name!r} must be {arg.type}, got {array.dtype} {array.shape}",
    )
    return array


def bind_arguments(
    plan: RuntimePlan, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], dict[tuple[str, ...], SparseTensor]]:
    """The arrays by label, and the sparse tensors by the labels of their coordinates and count."""
    values, tensors, waiting, named = {}, {}, list(args), dict(kwargs)
    for name, group in input_groups(plan):
        whole = None
        if len(group) == 3 and waiting and isinstance(waiting[0], SparseTensor):
            whole = waiting.pop(0)
        elif len(group) == 3 and not waiting and isinstance(named.get(name), SparseTensor):
            whole = named.pop(name)
        if whole is not None:
            mixed = [arg.abi_name for arg in group if arg.abi_name in named]
            require(
                not mixed, f"{name!r} is given both as a SparseTensor and as {', '.join(mixed)}"
            )
            tensors[group[0].name, group[2].name] = whole
            given = [physical_coords(whole.coordinates), whole.feats, whole.active_rows]
        else:
            given = []
            for arg in group:
                require(
                    waiting or arg.abi_name in named, f"the argument {arg.abi_name!r} is missing"
                )
                given.append(waiting.pop(0) if waiting else named.pop(arg.abi_name))
        values.update({arg.name: _checked(arg, value) for arg, value in zip(group, given)})
    names = ", ".join(arg.abi_name for arg in plan.args)
    require(not waiting, f"there are {len(waiting)} surplus arguments; the inputs are {names}")
    require(
        not named,
        f"the argument {next(iter(named), '')!r} is unknown or repeated; the inputs are {names}",
    )
    return values, dict(tensors.items())
