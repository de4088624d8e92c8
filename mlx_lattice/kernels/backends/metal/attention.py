"""Attention inside segments, and its gradients."""

from ctypes import c_int32

import mlx.core as mx

from ...groups import AttentionGroups
from ...operands import AttentionOptions
from ...tables import int32
from .. import plans
from .launch import UNUSED_FLOATS, UNUSED_ROWS, Outputs, float_bits, launch

# The head sizes, in eights, for which there is a program.
EIGHTS = (1, 2, 3, 4, 6, 8, 12, 16)
# One head's bias table, whose gradient takes 32 floats of threadgroup memory for each entry.
MOST_ENTRIES = 248

_UNUSED_SEED = mx.array([0] * 8, mx.uint32)


def eights_for(size: int) -> int | None:
    return next((eights for eights in EIGHTS if 8 * eights >= size), None)


def _launch(
    name: str,
    arrays: dict[str, mx.array],
    groups: AttentionGroups,
    options: AttentionOptions,
    outputs: Outputs,
    **constants: int,
) -> list[mx.array]:
    (queries, heads, size), (_, bias, dropping) = arrays["q"].shape, options
    eights, by_key = eights_for(size), bool(constants.get("BY_KEY"))
    assert eights is not None
    fragments = 4 if eights <= 2 else 2 if eights <= 6 else 1  # what the registers hold
    tiles = _tiles(groups, 8 * fragments, by_key)
    inputs = {
        **arrays,
        "tiles": tiles,
        "query_rows": groups.queries.indices,
        "key_rows": groups.keys.indices,
        "table": bias.table if bias else UNUSED_FLOATS,
        "query_cells": bias.query_cells if bias else UNUSED_ROWS,
        "key_cells": bias.key_cells if bias else UNUSED_ROWS,
        "seed": dropping.seed if dropping else _UNUSED_SEED,
    }
    sizes = {
        "queries": queries,
        "keys": arrays["k"].shape[0],
        "heads": heads,
        "size": size,
        "scale": float_bits(options.scale),
        "axes": bias.query_cells.shape[1] if bias else 0,
        "bins": bias.bins if bias else 0,
        "threshold": c_int32(dropping.threshold if dropping else 0).value,
        "gain": float_bits(dropping.gain if dropping else 1),
    }
    if constants.get("ENTRIES"):
        parts = tiles.shape[0], heads, sizes["axes"] * sizes["bins"]
        outputs = {**outputs, "by_table": (parts, mx.float32)}
    constants.update(EIGHTS=eights, ROW_FRAGMENTS=fragments, COLUMN_FRAGMENTS=1)
    return launch(
        name,
        arrays["q"].dtype,
        inputs,
        sizes,
        outputs,
        ((32, tiles.shape[0], heads), (32, 1 if constants.get("ENTRIES") else 4, 1)),
        constants=tuple(constants.items()),
        zeroed=not by_key and groups.queries.edges < queries,
    )


def _tiles(groups: AttentionGroups, rows: int, by_key: bool) -> mx.array:
    key = f"tiles of {rows} {'keys' if by_key else 'queries'}"
    if key not in groups.plans:
        sides = AttentionGroups.trusted(groups.keys, groups.queries) if by_key else groups
        groups.plans[key] = int32(plans.attention_tiles(sides, rows))
    tiles: mx.array = groups.plans[key]
    return tiles


def attention(
    q: mx.array, k: mx.array, v: mx.array, groups: AttentionGroups, options: AttentionOptions
) -> tuple[mx.array, mx.array]:
    outputs = {"out": (q.shape, q.dtype), "saved": ((q.shape[0], 2 * q.shape[1]), mx.float32)}
    out, saved = _launch("attention", {"q": q, "k": k, "v": v}, groups, options, outputs)
    return out, saved


def attention_gradient(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    out: mx.array,
    softmax: mx.array,
    grad: mx.array,
    groups: AttentionGroups,
    options: AttentionOptions,
) -> tuple[mx.array, ...]:
    name, arrays = "attention_gradient", {"q": q, "k": k, "v": v, "saved": softmax, "grad": grad}
    outputs = {"by_q": (q.shape, q.dtype), "dots": (q.shape[:2], mx.float32)}
    entries = MOST_ENTRIES if options.bias else 0
    by_q, dots, *parts = _launch(
        name, {**arrays, "out": out}, groups, options, outputs, BY_KEY=0, ENTRIES=entries
    )
    outputs = dict.fromkeys(("by_k", "by_v"), ((groups.keys.edges, *k.shape[1:]), k.dtype))
    by_edges = _launch(
        name, {**arrays, "dots": dots}, groups, options, outputs, BY_KEY=1, ENTRIES=0
    )
    return by_q, *by_edges, parts[0].sum(axis=0) if parts else mx.zeros((q.shape[1], 0))
