"""The variants of each kernel, and the fixed rule that puts them in order.

A variant is one compiled program, or one recipe of MLX's own kernels. Most kernels have one for
each type. The convolution kernels have several, of which ``tuning`` may name another favourite.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import mlx.core as mx

from ...operands import AttentionOptions, Epilogue, Filters, PackedWeight
from ...tables import Table
from .. import KERNELS, plans
from . import attention, channels, events, gemm, outer, rows
from .launch import Constants, blocks

# A launch of fewer threadgroups than this would leave a large GPU idle.
ENOUGH_THREADGROUPS = 128
# Layers with more channels than this on both sides repay staging.
NARROW = 64

# The shapes of gemm_direct.metal: row fragments, most column fragments, SIMD-groups to a block.
_DIRECT = {"direct": (2, 8, 1), "tall": (4, 4, 1), "split": (2, 4, 4), "fine": (1, 2, 4)}


class Variant(NamedTuple):
    kernel: str
    dtype: mx.Dtype
    name: str = ""
    constants: Constants = ()

    def __str__(self) -> str:
        constants = ", ".join(f"{name.lower()}={value}" for name, value in self.constants)
        if self.name:
            return f"{self.kernel}/{self.name}({constants})"
        return f"{self.kernel}({constants})" if constants else self.kernel


class Problem(NamedTuple):
    """What a tuned choice holds for. Rows count in powers of four, and density in powers of two."""

    role: str
    dtype: mx.Dtype
    inputs: int
    outputs: int
    taps: int
    rows: int
    density: int

    def __str__(self) -> str:
        return (
            f"{self.role} {str(self.dtype).removeprefix('mlx.core.')} {self.inputs}x{self.outputs} "
            f"taps={self.taps} rows<{self.rows} pairs/row<{self.density}"
        )


def problem_of(kernel: str, x: mx.array, other: Any, table: Table, *rest: Any) -> Problem | None:
    """None where there is nothing to tune: grouped, packed and one-tap identity products."""
    if rest[0] > 1 or table.neighbours is None or isinstance(other, PackedWeight):
        return None
    if kernel == "gather_outer":
        role, inputs, outputs = "weight-gradient", x.shape[1], other.shape[1]
    else:
        role, (outputs, _, inputs) = "input-gradient" if rest[2] else "forward", other.shape
    size, per_row = table.outputs, plans.tap_starts(table)[-1] // max(table.outputs, 1)
    buckets = 4 ** blocks(size.bit_length(), 2), 2 ** per_row.bit_length()
    return Problem(role, x.dtype, inputs, outputs, table.taps, *buckets)


@cache
def runner(variant: Variant) -> Callable[..., Any]:
    """The function that takes the kernel's operands."""
    if not variant.name:
        module = next(m for m in (rows, channels, events, attention) if hasattr(m, variant.kernel))
        function: Callable[..., Any] = getattr(module, variant.kernel)
        return function
    module = gemm if variant.kernel == "gather_gemm" else outer
    name = "direct" if variant.name in _DIRECT else variant.name
    return partial(getattr(module, name), variant.constants)


def _fragments(width: int, most: int) -> int:
    """The fragments in a block, if ``width`` is cut into equal blocks of at most ``most``."""
    return blocks(blocks(width, 8), blocks(width, 8 * most))


@cache
def _gemm_variants(
    names: tuple[str, ...], dtype: mx.Dtype, width: int, transposed: bool, fused: bool, bits: int
) -> tuple[Variant, ...]:
    def variant(name: str) -> Variant:
        constants = {"TRANSPOSED": int(transposed), "FUSED": int(fused), "BITS": 0}
        if name in _DIRECT:
            height, most, shares = _DIRECT[name]
            constants.update(ROW_FRAGMENTS=height, COLUMN_FRAGMENTS=_fragments(width, most))
            constants.update(SHARES=shares, BITS=bits)
        elif name == "staged":
            constants.update(ROW_FRAGMENTS=4, COLUMN_FRAGMENTS=4)
        elif name == "matmul":
            constants["BITS"] = bits
        return Variant("gather_gemm", dtype, name, tuple(constants.items()))

    return tuple(map(variant, names))


def _gemm_order(count: int, depth: int, width: int, groups: int, packed: bool) -> tuple[str, ...]:
    if blocks(count, 64) * blocks(width, 64) * groups >= ENOUGH_THREADGROUPS:
        if min(depth, width) > NARROW and not packed:
            return "staged", "direct", "tall", "split", "fine"
        return "direct", "tall", "split", "fine", "staged"
    if blocks(count, 16) * blocks(width, 32) * groups >= ENOUGH_THREADGROUPS:
        return "split", "fine", "direct", "tall", "staged"
    return "fine", "split", "direct", "tall", "staged"


def _for_gemm(
    x: mx.array, weight: Filters, table: Table, groups: int, epilogue: Epilogue, transposed: bool
) -> tuple[Variant, ...]:
    depth, count = x.shape[1] // groups, table.sources if transposed else table.outputs
    width = weight.shape[2] if transposed else weight.shape[0] // groups
    linear, bits = table.neighbours is None and groups == 1, 0
    if isinstance(weight, PackedWeight):  # in any other grouping it has to be unpacked
        known = weight.group_size in (32, 64, 128)
        bits = weight.bits if known and (linear or table.taps > 1) else 0
    names = _gemm_order(count, depth, width, groups, bits > 0)
    if linear:
        # Before a norm, MLX's product would need a float32 copy of float16 features.
        own_first = x.dtype == mx.float16 and not epilogue.only_bias
        names = ("matmul",) if bits else (*names, "matmul") if own_first else ("matmul", *names)
    elif groups == 1:
        names = *names, "gather_mm"
    elif depth == width == 1:
        names = "depthwise", *names
    return _gemm_variants(names, x.dtype, max(width, 1), transposed, not epilogue.only_bias, bits)


@cache
def _outer_variants(
    dtype: mx.Dtype, inputs: int, outputs: int, special: str | None
) -> tuple[Variant, ...]:
    def tiled(name: str, height: int, width: int) -> Variant:
        constants = ("ROW_FRAGMENTS", height), ("COLUMN_FRAGMENTS", width)
        return Variant("gather_outer", dtype, name, constants)

    direct = tiled("direct", _fragments(max(outputs, 1), 4), _fragments(max(inputs, 1), 4))
    both = direct, tiled("staged", 4, 4)
    first = (Variant("gather_outer", dtype, special),) if special else ()
    return first + (both[::-1] if min(inputs, outputs) > NARROW else both)


def _for_outer(x: mx.array, grad: mx.array, table: Table, groups: int) -> tuple[Variant, ...]:
    inputs, outputs, special = x.shape[1] // groups, grad.shape[1] // groups, None
    if groups == 1 and table.neighbours is None:
        special = "matmul"
    elif groups > 1 and inputs == outputs == 1:
        special = "depthwise"
    return _outer_variants(x.dtype, inputs, outputs, special)


def _attention_variant(kernel: str, dtype: mx.Dtype, eights: int, biased: bool) -> Variant:
    own = [("BIASED", int(biased))] if kernel == "attention_gradient" else []
    return Variant(kernel, dtype, "", (("EIGHTS", eights), *own))


def _for_attention(kernel: str, q: mx.array, options: AttentionOptions) -> tuple[Variant, ...]:
    eights, entries = (
        attention.eights_for(q.shape[2]),
        options.bias.table.shape[1] if options.bias else 0,
    )
    if eights is None or (kernel == "attention_gradient" and entries > attention.MOST_ENTRIES):
        return ()
    return (_attention_variant(kernel, q.dtype, eights, entries > 0),)


def candidates(kernel: str, *operands: Any) -> tuple[Variant, ...]:
    """The variants that can run a call, best first by a rule that depends on sizes alone.

    With none, the call is for the portable path.
    """
    match kernel:
        case "attention" | "attention_gradient":
            return _for_attention(kernel, operands[0], operands[-1])
        case "gather_gemm":
            return _for_gemm(*operands)
        case "gather_outer":
            return _for_outer(*operands)
        case "event_product":
            return (Variant(kernel, (operands[3] or operands[4])[1].dtype),)
        case "random_product":
            return (Variant(kernel, mx.float32),)
    return (Variant(kernel, operands[0].dtype),)


def every_variant(dtype: mx.Dtype, widths: Sequence[int] = range(8, 65, 8)) -> list[Variant]:
    """All that a call can choose for layers of these widths. The default widths leave none out."""
    attending = "attention", "attention_gradient"
    own = {
        "gather_gemm",
        "gather_outer",
        *attending,
        *([] if dtype == mx.float32 else ["random_product", "adam_step"]),
    }
    found = [Variant(kernel, dtype) for kernel in KERNELS if kernel not in own]
    names = (*_DIRECT, "staged", "matmul", "gather_mm", "depthwise")
    roles = (False, False), (False, True), (True, False)  # transposed, fused
    for width, (transposed, fused), bits in product(widths, roles, (0, 4, 8)):
        if not (transposed and bits):  # the input gradient unpacks its weight
            found += _gemm_variants(names, dtype, width, transposed, fused, bits)
    for inputs, outputs, special in product(widths, widths, ("matmul", "depthwise")):
        found += _outer_variants(dtype, inputs, outputs, special)
    for kernel, width, times, biased in product(attending, widths, (1, 2), (False, True)):
        if eights := attention.eights_for(width * times):
            found.append(_attention_variant(kernel, dtype, eights, biased))
    return list(dict.fromkeys(found))
