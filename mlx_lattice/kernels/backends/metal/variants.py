"""The variants of each kernel, and the fixed rule that puts them in order.

A variant is one compiled program, or one recipe of MLX's own kernels. Most kernels have one for
each type. The convolution kernels have several, of which ``tuning`` may name another favourite.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import mlx.core as mx

from ...operands import AttentionOptions, PackedWeight
from ...tables import Table
from .. import KERNELS, plans
from . import attention, channels, events, gemm, outer, rows
from .gemm import Product
from .launch import Constants, blocks

# A launch of fewer threadgroups than this would leave a large GPU idle.
ENOUGH_THREADGROUPS = 64
# Layers with more channels than this on both sides repay staging.
NARROW = 64

# The shapes of gemm_direct.metal: row fragments, most column fragments, SIMD-groups to a block.
_DIRECT = {"direct": (4, 4, 1), "tall": (4, 4, 4), "split": (2, 4, 4), "fine": (1, 2, 4)}
_ATTENDING = "attention", "attention_gradient"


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
    kernel, constants = variant.kernel, variant.constants
    name = "direct" if variant.name in _DIRECT else variant.name
    if kernel == "gather_gemm":
        return lambda *operands: getattr(gemm, name)(constants, Product(*operands))
    if kernel == "gather_outer":
        return partial(getattr(outer, name), constants)
    if kernel in _ATTENDING:
        return partial(getattr(attention, kernel), constants)
    module = next(m for m in (rows, channels, events) if hasattr(m, kernel))
    function: Callable[..., Any] = getattr(module, kernel)
    return function


class Layer(NamedTuple):
    """The sizes of a product that never change. Its channels are those of one group."""

    inputs: int
    outputs: int
    taps: int
    groups: int

    def known(self) -> dict[str, int]:
        """For channels in whole eights, a program of their own, which needs half the registers."""
        if self.inputs % 8 or self.outputs % 8 or not min(self):
            return {}
        return {"WHOLE": 1, **{name.upper(): size for name, size in zip(self._fields, self)}}


def _fragments(width: int, most: int) -> int:
    """The fragments in a block, if ``width`` is cut into equal blocks of at most ``most``."""
    width = max(width, 1)
    return blocks(blocks(width, 8), blocks(width, 8 * most))


@cache
def _gemm_variants(
    names: tuple[str, ...], dtype: mx.Dtype, layer: Layer, transposed: bool, fused: bool, bits: int
) -> tuple[Variant, ...]:
    def variant(name: str) -> Variant:
        constants = {"TRANSPOSED": int(transposed), "FUSED": int(fused), "BITS": 0}
        if name in _DIRECT:
            height, most, shares = _DIRECT[name]
            if not layer.known():  # ragged ends cost registers and code
                most = 2
            constants.update(ROW_FRAGMENTS=height, COLUMN_FRAGMENTS=_fragments(layer.outputs, most))
            constants.update(DEPTH_FRAGMENTS=1 if layer.inputs <= 8 else 2, SHARES=shares)
            constants.update(layer.known(), BITS=bits)
        elif name == "staged":
            constants.update(layer.known(), ROW_FRAGMENTS=4, COLUMN_FRAGMENTS=4)
        elif name == "matmul":
            constants["BITS"] = bits
        return Variant("gather_gemm", dtype, name, tuple(constants.items()))

    return tuple(map(variant, names))


def _gemm_order(count: int, layer: Layer, packed: bool) -> tuple[str, ...]:
    """The largest block that fills the GPU comes first: it loads the fewest bytes."""

    def fills(height: int, width: int, times: int = 1) -> bool:
        threadgroups = blocks(count, height) * blocks(layer.outputs, width) * layer.groups
        return threadgroups >= times * ENOUGH_THREADGROUPS

    if min(layer.inputs, layer.outputs) > NARROW and not packed and fills(64, 64):
        return "staged", "direct", "tall", "split", "fine"
    if fills(128, 32, times=2):  # its SIMD-groups walk all taps, so their ends are more ragged
        return "direct", "tall", "split", "fine", "staged"
    if fills(32, 32):
        return "tall", "split", "fine", "direct", "staged"
    if fills(16, 32):
        return "split", "fine", "tall", "direct", "staged"
    return "fine", "split", "tall", "direct", "staged"


def _for_gemm(call: Product) -> tuple[Variant, ...]:
    x, weight, table, groups, epilogue, transposed = call
    layer = Layer(call.depth, call.width, table.taps, groups)
    linear, bits = table.neighbours is None and groups == 1, 0
    if isinstance(weight, PackedWeight):  # in any other grouping it has to be unpacked
        known = weight.group_size in (32, 64, 128)
        bits = weight.bits if known and (linear or table.taps > 1) else 0
    names = _gemm_order(table.sources if transposed else table.outputs, layer, bits > 0)
    if linear and bits:
        names = ("matmul",)
    elif linear:
        # Before a norm, MLX's product would need a float32 copy of float16 features.
        names = (*names, "matmul") if call.may_overflow else ("matmul", *names)
    elif groups == 1:
        names = *names, "gather_mm"
    elif layer.inputs == layer.outputs == 1:
        names = "depthwise", *names
    return _gemm_variants(names, x.dtype, layer, transposed, not epilogue.only_bias, bits)


@cache
def _outer_variants(dtype: mx.Dtype, layer: Layer, special: str | None) -> tuple[Variant, ...]:
    def tiled(name: str, height: int, width: int) -> Variant:
        constants = {"ROW_FRAGMENTS": height, "COLUMN_FRAGMENTS": width}
        if layer.outputs % height == 0:  # a lane loads that many at once
            constants.update(layer.known())
            constants.pop("TAPS", None)
        return Variant("gather_outer", dtype, name, tuple(constants.items()))

    direct = tiled("direct", _fragments(layer.outputs, 4), _fragments(layer.inputs, 4))
    variants = [direct, tiled("staged", 4, 4)]
    if min(layer.inputs, layer.outputs) > NARROW:
        variants.reverse()
    if special:
        variants.insert(0, Variant("gather_outer", dtype, special))
    elif layer.groups == 1:
        variants.append(Variant("gather_outer", dtype, "segmented_mm"))
    return tuple(variants)


def _for_outer(x: mx.array, grad: mx.array, table: Table, groups: int) -> tuple[Variant, ...]:
    layer, special = Layer(x.shape[1] // groups, grad.shape[1] // groups, table.taps, groups), None
    if groups == 1 and table.neighbours is None:
        special = "matmul"
    elif groups > 1 and layer.inputs == layer.outputs == 1:
        special = "depthwise"
    return _outer_variants(x.dtype, layer, special)


@cache
def _attention_variants(
    kernel: str, dtype: mx.Dtype, size: int, biased: bool, dropping: bool
) -> tuple[Variant, ...]:
    eights = attention.eights_for(size)
    if eights is None:
        return ()
    constants = {"EIGHTS": eights, "BIASED": int(biased), "DROPPING": int(dropping)}
    constants.update(ROW_FRAGMENTS=attention.row_fragments(eights), COLUMN_FRAGMENTS=1)
    if size == 8 * eights:
        constants.update(WHOLE=1, SIZE=size)
    return (Variant(kernel, dtype, "", tuple(constants.items())),)


def _for_attention(kernel: str, q: mx.array, options: AttentionOptions) -> tuple[Variant, ...]:
    entries = options.bias.table.shape[1] if options.bias else 0
    if kernel == "attention_gradient" and entries > attention.MOST_ENTRIES:
        return ()
    return _attention_variants(kernel, q.dtype, q.shape[2], entries > 0, bool(options.dropping))


def candidates(kernel: str, *operands: Any) -> tuple[Variant, ...]:
    """The variants that can run a call, best first by a rule that depends on sizes alone.

    With none, the call is for the portable path.
    """
    match kernel:
        case "attention" | "attention_gradient":
            return _for_attention(kernel, operands[0], operands[-1])
        case "gather_gemm":
            return _for_gemm(Product(*operands))
        case "gather_outer":
            return _for_outer(*operands)
        case "event_product":
            return (Variant(kernel, (operands[3] or operands[4])[1].dtype),)
        case "random_product":
            return (Variant(kernel, mx.float32),)
    return (Variant(kernel, operands[0].dtype),)


def every_variant(dtype: mx.Dtype, widths: Sequence[int] = range(8, 65, 8)) -> list[Variant]:
    """Each kernel's variants, for layers of these widths and of one channel less."""
    own = {
        "gather_gemm",
        "gather_outer",
        *_ATTENDING,
        *([] if dtype == mx.float32 else ["random_product", "adam_step"]),
    }
    found = [Variant(kernel, dtype) for kernel in KERNELS if kernel not in own]
    layers = [Layer(size, size, 8, 1) for width in widths for size in (width - 1, width)]
    names = (*_DIRECT, "staged", "matmul", "gather_mm", "depthwise")
    roles = (False, False), (False, True), (True, False)  # transposed, fused
    for layer, (transposed, fused), bits in product(layers, roles, (0, 4, 8)):
        if not (transposed and bits):  # the input gradient unpacks its weight
            found += _gemm_variants(names, dtype, layer, transposed, fused, bits)
    for layer, special in product(layers, ("matmul", "depthwise", None)):
        found += _outer_variants(dtype, layer, special)
    for kernel, layer, has_options in product(_ATTENDING, layers, (False, True)):
        found += _attention_variants(kernel, dtype, layer.inputs, has_options, has_options)
    return list(dict.fromkeys(found))
