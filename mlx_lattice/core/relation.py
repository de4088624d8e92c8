"""Which input rows each output row reads, and by which tap."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..kernels import Array, Segments, Table, int32, native
from .sites import Sites
from .types import Triple, count_array
from .window import KernelSpec, coarser, finer, tap_offsets


class Link(NamedTuple):
    """The geometry of one convolution or pooling: its output rows and its table."""

    out: Sites
    table: Table


def _check_target(target: Sites, stride: Triple) -> Sites:
    if target.stride != stride:
        raise ValueError(f"the target coordinates must have stride {stride}, got {target.stride}")
    return target


def link_down(
    source: Sites, spec: KernelSpec, target: Sites | None = None, convention: str = "lattice"
) -> Link:
    """A forward window, onto ``target`` or the convention's own output rows."""
    window = spec.window(convention)
    if target is not None:
        out = _check_target(target, coarser(source.stride, spec.stride))
    elif convention == "lattice" or window.tiles:
        out = source.parents(spec.stride)
    else:
        out = source.reach(window, to_fine=False)
    return Link(out, out.table_from(source, window))


def link_up(source: Sites, spec: KernelSpec, target: Sites | None = None) -> Link:
    """A transposed window, onto ``target`` or every site that it reaches."""
    window = spec.window("torch")
    if target is None:
        out = source.reach(window, to_fine=True)
    else:
        out = _check_target(target, finer(source.stride, spec.stride))
    table = source.table_from(out, window)
    return Link(out, table if table.neighbours is None else table.inverse)


@dataclass(frozen=True, eq=False)
class RelationEdges:
    """Per edge, its input row, output row and tap."""

    in_rows: mx.array
    out_rows: mx.array
    kernel_ids: mx.array

    @property
    def capacity(self) -> int:
        return self.in_rows.size


@dataclass(frozen=True, eq=False)
class RelationGroups:
    """Group ``g`` holds the edges ``edge_ids[row_offsets[g]:row_offsets[g + 1]]``."""

    row_offsets: mx.array
    edge_ids: mx.array


@dataclass(frozen=True, eq=False)
class RelationTable:
    """``out_in_map[row, tap]`` is an input row or -1.

    ``row_masks`` has a bit per tap, 32 to a word.
    """

    out_in_map: mx.array
    row_masks: mx.array


class KernelRelation:
    """The edges of a kernel between two coordinate sets, grouped by output row and then tap.

    Get one from ``ops.kernel_relation`` and its siblings. Views are built on first use, and are
    copies: changing one cannot affect a convolution.
    """

    def __init__(self, source: Sites, link: Link, kernel_offsets: tuple[Triple, ...]) -> None:
        self._table = link.table
        self._out_rows = link.out.padded_rows
        self.kernel_offsets = kernel_offsets
        self.n_kernels = link.table.taps
        self.n_in_capacity = source.capacity
        self.n_out_capacity = link.out.capacity
        self.implicit_gemm: RelationTable | None = None

    def __repr__(self) -> str:
        table = self._table
        return (
            f"KernelRelation(inputs={table.sources}, outputs={table.outputs}, "
            f"taps={table.taps}, edges={table.pair_count()})"
        )

    @property
    def _segments(self) -> Segments:
        return self._table.edges[0]

    @cached_property
    def out_coords(self) -> mx.array:
        return mx.array(self._out_rows)

    @cached_property
    def edges(self) -> RelationEdges:
        segments, taps = self._table.edges
        columns = np.asarray(segments.indices), segments.owners(), np.asarray(taps)
        return RelationEdges(*map(int32, columns))

    @property
    def edge_capacity(self) -> int:
        return self._segments.edges

    @property
    def counts(self) -> mx.array:
        """``[edges, output rows]``."""
        return count_array(self.edge_capacity, self._table.outputs)

    @property
    def edge_count(self) -> mx.array:
        return count_array(self.edge_capacity)

    @property
    def out_count(self) -> mx.array:
        return count_array(self._table.outputs)

    @cached_property
    def output_csr(self) -> RelationGroups:
        return RelationGroups(*native.group_by(self._segments.owners(), self.n_out_capacity))

    @cached_property
    def input_csr(self) -> RelationGroups:
        keys = np.asarray(self._segments.indices)
        return RelationGroups(*native.group_by(keys, self.n_in_capacity))

    @cached_property
    def kernel_csr(self) -> RelationGroups:
        return RelationGroups(*native.group_by(np.asarray(self._table.edges[1]), self.n_kernels))

    out_view = property(lambda self: self.output_csr)
    in_view = property(lambda self: self.input_csr)
    kernel_view = property(lambda self: self.kernel_csr)
    row_offsets = property(lambda self: self.output_csr.row_offsets)
    in_row_offsets = property(lambda self: self.input_csr.row_offsets)
    in_edge_ids = property(lambda self: self.input_csr.edge_ids)
    kernel_row_offsets = property(lambda self: self.kernel_csr.row_offsets)
    kernel_edge_ids = property(lambda self: self.kernel_csr.edge_ids)

    def require_implicit_gemm(self) -> RelationTable:
        """The relation as a ``(rows, K)`` table."""
        if self.implicit_gemm is None:
            table: Array = np.full((self.n_out_capacity, self.n_kernels), -1, np.int32)
            table[: self._table.outputs] = self._table.host().T
            bits = np.pad(table >= 0, ((0, 0), (0, -self.n_kernels % 32)))
            masks = np.packbits(bits, axis=1, bitorder="little").view(np.int32)
            self.implicit_gemm = RelationTable(mx.array(table), int32(masks))
        return self.implicit_gemm


def relation(
    source: Sites, spec: KernelSpec, target: Sites | None = None, *, transposed: bool = False
) -> KernelRelation:
    """The set's cached relation."""

    def build() -> KernelRelation:
        link = (link_up if transposed else link_down)(source, spec, target)
        return KernelRelation(source, link, tap_offsets(spec, "torch" if transposed else "lattice"))

    return source.cached(("relation", spec, transposed), build, target)
