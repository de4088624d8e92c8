"""The bytes, registers and code of the Metal programs that some work launches, beside steel's."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import mlx.core as mx

import mlx_lattice
from mlx_lattice import kernels
from mlx_lattice.kernels.backends.metal import checked, launch

from emulator import Launch, default_toolchain, launching
from emulator.registers import footprint
from emulator.steel import steel_linear, steel_text

_MATRIX_OP = 8**3  # multiply-adds
_PRODUCT = re.compile(r"lattice_(gemm|outer|attention)")
_FIRST_SAMPLE = 4  # threadgroups


@contextmanager
def on_metal(metal_kernel: Any) -> Iterator[None]:
    """Metal with this for ``mx.fast.metal_kernel``, and no first-use check to add to the counts."""
    launch.compiled.cache_clear()
    try:
        with (
            patch.object(mx.fast, "metal_kernel", metal_kernel),
            patch.object(checked, "compare", lambda *variants: None),
            patch.object(checked, "_passed", set()),
            mlx_lattice.use_backend("metal"),
        ):
            yield
    finally:
        launch.compiled.cache_clear()


def _counted(each: Launch, most_matrix_ops: int | None) -> Counter[str]:
    """A large launch is scaled up from a sample of its threadgroups."""
    # What is read and multiplied depends on the tables alone.
    inputs = {
        name: array if array.dtype in (mx.int32, mx.uint32) else mx.zeros_like(array)
        for name, array in each.inputs.items()
    }
    threadgroups = math.prod(map(launch.blocks, each.shape[:3], each.shape[3:]))

    def sampled(one_in: int) -> Counter[str]:
        counts = each._replace(inputs=inputs).run(default_toolchain(), max(one_in, 1))[1]
        scale = threadgroups / counts["threadgroups"]
        return Counter({key: round(value * scale) for key, value in counts.items()})

    if most_matrix_ops is None:
        return sampled(1)
    first = sampled(threadgroups // _FIRST_SAMPLE)
    one_in = max(first["matrix_ops"] // most_matrix_ops, 1)
    return sampled(one_in) if one_in < threadgroups // _FIRST_SAMPLE else first


def _traffic(counts: Counter[str], space: str) -> float:
    moved = counts[f"{space}_bytes_read"] + counts[f"{space}_bytes_written"]
    return moved / max(_MATRIX_OP * counts["matrix_ops"], 1)


@cache
def steel() -> dict[str, float]:
    """MLX's own GEMM, on 128 channels."""
    counts = steel_linear(mx.zeros((256, 128)), mx.zeros((128, 128)))[1]
    return _figures(counts, steel_text(mx.float32))


def _figures(counts: Counter[str], text: str) -> dict[str, float]:
    registers, spilled, code = footprint(text)
    return {
        "device_bytes_per_multiply_add": _traffic(counts, "device"),
        "threadgroup_bytes_per_multiply_add": _traffic(counts, "threadgroup"),
        "registers": registers,
        "spilled_bytes": spilled,
        "kb": code / 1000,
    }


def _useful_multiply_adds(call: kernels.Call) -> int:
    x, other, table, groups = call.operands[:4]
    is_outer = call.variant.kernel == "gather_outer"
    per_pair = x.shape[1] * other.shape[1] // groups if is_outer else other.size // table.taps
    return int(table.pair_count() * per_pair)


def _label(each: Launch) -> str:
    constants = re.findall(r"^#define ([A-Z_]+) (\d+)$", each.text.partition("//")[0], re.MULTILINE)
    name = re.search(r"lattice_([a-z_]+)_\d", each.name)
    assert name
    return " ".join([name[1], *(f"{key.lower()}={value}" for key, value in constants)])


def measure(work: Callable[[], Any], most_matrix_ops: int | None = 20_000) -> dict[str, Any]:
    """Of each float32 program that multiplies matrices, and of all, weighted by their products.

    ``work`` gets zeros from every launch, and should evaluate nothing.
    """
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    texts, sizes, useful = {}, [], Counter[str]()

    def count(each: Launch) -> list[mx.array]:
        if _PRODUCT.search(each.name):
            counts, label = _counted(each, most_matrix_ops), _label(each)
            totals[label].update(counts, launches=1)
            texts[label] = each.text
            sizes.append(2 * _MATRIX_OP * counts["matrix_ops"])
        return [mx.zeros(*output) for output in each.outputs.values()]

    def watch(call: kernels.Call) -> None:
        if call.variant.name != "matmul":
            useful[call.variant.kernel] += _useful_multiply_adds(call)

    with on_metal(launching(count)), kernels.watching(watch):
        work()

    def issued(*kinds: str) -> int:
        own = (counts for label, counts in totals.items() if label.startswith(kinds))
        return _MATRIX_OP * sum(counts["matrix_ops"] for counts in own)

    programs = {
        label: {
            "launches": counts["launches"],
            "share_of_work": _MATRIX_OP * counts["matrix_ops"] / issued(""),
            **_figures(counts, texts[label]),
        }
        for label, counts in totals.items()
    }

    def mean(key: str) -> float:
        return sum(program["share_of_work"] * program[key] for program in programs.values())

    spaces = "device_bytes_per_multiply_add", "threadgroup_bytes_per_multiply_add"
    return {
        "registers_over_steel": mean("registers") / steel()["registers"],
        "largest_program_kb": max(program["kb"] for program in programs.values()),
        **{space: mean(space) for space in spaces},
        "bytes_over_steel": sum(map(mean, spaces)) / sum(steel()[space] for space in spaces),
        "largest_launch_gflop": max(sizes) / 1e9,
        "useful_share": useful["gather_gemm"] / issued("gemm"),
        "useful_share_with_weight_gradients": useful.total() / issued("gemm", "outer"),
        "programs": programs | {"steel": steel()},
    }
