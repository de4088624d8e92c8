"""Attention inside segments, and its gradients."""

from ctypes import c_int32
from itertools import pairwise

import mlx.core as mx
import numpy as np

from ...groups import AttentionGroups
from ...operands import AttentionOptions
from ...tables import int32
from ...values import cached_constant
from .. import plans
from . import pieces
from .launch import UNUSED_FLOATS, UNUSED_ROWS, Constants, Outputs, float_bits, launch

# The head sizes, in eights, for which there is a program.
EIGHTS = (1, 2, 3, 4, 6, 8, 12, 16)
# One head's bias table, whose gradient takes 32 floats of threadgroup memory for each entry.
MOST_ENTRIES = 248


@cached_constant
def _unused_seed() -> mx.array:
    return mx.array([0] * 8, mx.uint32)


def eights_for(size: int) -> int | None:
    return next((eights for eights in EIGHTS if 8 * eights >= size), None)


def row_fragments(eights: int) -> int:
    """A tile's rows in eights: what the registers hold."""
    return {1: 4, 2: 4, 3: 2, 4: 2}.get(eights, 1)


def _ranges(tiles: mx.array, cost_of_a_row: int) -> list[mx.array]:
    """The tiles of each launch, if a row that a tile meets costs so many multiply-adds."""
    host = np.asarray(tiles)
    totals = np.cumsum(host[:, 3] - host[:, 2], dtype=np.int64)
    most = max(pieces.most_pairs(cost_of_a_row), 1)
    if not len(totals) or totals[-1] <= most:
        return [tiles]
    cuts = np.unique([0, *np.searchsorted(totals, range(most, totals[-1], most)), len(host)])
    return [int32(host[start:end]) for start, end in pairwise(cuts)]


def _launch(
    name: str,
    constants: Constants,
    products: int,
    arrays: dict[str, mx.array],
    groups: AttentionGroups,
    options: AttentionOptions,
    outputs: Outputs,
) -> list[mx.array]:
    """Each result has one writer, so those of several launches join by their sum."""
    (queries, heads, size), (_, bias, dropping) = arrays["q"].shape, options
    values = dict(constants)
    height, by_key = 8 * values["ROW_FRAGMENTS"], bool(values.get("BY_KEY"))
    inputs = {
        **arrays,
        "query_rows": groups.queries.indices,
        "key_rows": groups.keys.indices,
        "table": bias.table if bias else UNUSED_FLOATS,
        "query_cells": bias.query_cells if bias else UNUSED_ROWS,
        "key_cells": bias.key_cells if bias else UNUSED_ROWS,
        "seed": dropping.seed if dropping else _unused_seed(),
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
    ranges = _ranges(_tiles(groups, height, by_key), products * height * heads * size)
    zeroed = len(ranges) > 1 or (not by_key and groups.queries.edges < queries)
    totals: list[mx.array] = []
    for tiles in ranges:
        inputs["tiles"] = pieces.after(tiles, totals[0] if totals else None)
        own, together = dict(outputs), 4
        if values.get("ENTRIES"):
            own["by_table"] = (len(tiles), heads, sizes["axes"] * sizes["bins"]), mx.float32
            together = 1
        shape = (32, len(tiles), heads), (32, together, 1)
        results = launch(
            name, arrays["q"].dtype, inputs, sizes, own, shape, constants=constants, zeroed=zeroed
        )
        if values.get("ENTRIES"):
            results[-1] = results[-1].sum(axis=0)
        totals = list(map(mx.add, totals, results)) if totals else results
    return totals


def _tiles(groups: AttentionGroups, rows: int, by_key: bool) -> mx.array:
    key = f"tiles of {rows} {'keys' if by_key else 'queries'}"
    if key not in groups.plans:
        sides = AttentionGroups.trusted(groups.keys, groups.queries) if by_key else groups
        groups.plans[key] = int32(plans.attention_tiles(sides, rows))
    tiles: mx.array = groups.plans[key]
    return tiles


def attention(
    constants: Constants,
    q: mx.array,
    k: mx.array,
    v: mx.array,
    groups: AttentionGroups,
    options: AttentionOptions,
) -> tuple[mx.array, mx.array]:
    outputs = {"out": (q.shape, q.dtype), "saved": ((q.shape[0], 2 * q.shape[1]), mx.float32)}
    out, saved = _launch(
        "attention", constants, 2, {"q": q, "k": k, "v": v}, groups, options, outputs
    )
    return out, saved


def attention_gradient(
    constants: Constants,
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
    by_query = *constants, ("BY_KEY", 0), ("ENTRIES", MOST_ENTRIES if options.bias else 0)
    by_q, dots, *by_table = _launch(
        name, by_query, 3, {**arrays, "out": out}, groups, options, outputs
    )
    outputs = dict.fromkeys(("by_k", "by_v"), ((groups.keys.edges, *k.shape[1:]), k.dtype))
    by_key = *constants, ("BY_KEY", 1), ("ENTRIES", 0)
    by_edges = _launch(name, by_key, 4, {**arrays, "dots": dots}, groups, options, outputs)
    return by_q, *by_edges, by_table[0] if by_table else mx.zeros((q.shape[1], 0))
