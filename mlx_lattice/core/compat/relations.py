"""A kernel's table as the published package shows it: lists of edges, grouped in several ways.

The builders at the end are stated once, for a coordinate set. The manager and ``ops`` give them
the forms that take a key, a tensor or an array.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
import numpy as np

from ...kernels import Array, Segments, geometry, int32
from ..conventions import window_convention
from ..coordinates import Coordinates
from ..links import Link, link_down, link_up
from ..types import Axes, count_array
from ..window import KernelSpec, tap_offsets
from .padding import capacity, padded_rows, without_padding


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

    Args:
        source: The input's coordinate set.
        link: The output's set and the table.
        kernel_offsets: Where each tap lies in the window.
    """

    def __init__(self, source: Coordinates, link: Link, kernel_offsets: tuple[Axes, ...]) -> None:
        self._table = link.table
        self._out_rows = padded_rows(link.out)
        self.kernel_offsets = kernel_offsets
        self.n_kernels = link.table.taps
        self.n_in_capacity = capacity(source)
        self.n_out_capacity = capacity(link.out)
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
        """The output rows, ``(M, 1 + D)``."""
        return mx.array(self._out_rows)

    @cached_property
    def edges(self) -> RelationEdges:
        """Each edge's input row, output row and tap."""
        segments, taps = self._table.edges
        columns = np.asarray(segments.indices), segments.owners(), np.asarray(taps)
        return RelationEdges(*map(int32, columns))

    @property
    def edge_capacity(self) -> int:
        """The number of edges."""
        return self._segments.edges

    @property
    def counts(self) -> mx.array:
        """``[edges, output rows]``."""
        return count_array(self.edge_capacity, self._table.outputs)

    @property
    def edge_count(self) -> mx.array:
        """The number of edges, as an array of one value."""
        return count_array(self.edge_capacity)

    @property
    def out_count(self) -> mx.array:
        """The number of output rows, as an array of one value."""
        return count_array(self._table.outputs)

    @cached_property
    def output_csr(self) -> RelationGroups:
        """The edges, grouped by output row."""
        return RelationGroups(*geometry.group_by(self._segments.owners(), self.n_out_capacity))

    @cached_property
    def input_csr(self) -> RelationGroups:
        """The edges, grouped by input row."""
        keys = np.asarray(self._segments.indices)
        return RelationGroups(*geometry.group_by(keys, self.n_in_capacity))

    @cached_property
    def kernel_csr(self) -> RelationGroups:
        """The edges, grouped by tap."""
        return RelationGroups(*geometry.group_by(np.asarray(self._table.edges[1]), self.n_kernels))

    out_view = property(lambda self: self.output_csr, doc="The same as ``output_csr``.")
    in_view = property(lambda self: self.input_csr, doc="The same as ``input_csr``.")
    kernel_view = property(lambda self: self.kernel_csr, doc="The same as ``kernel_csr``.")
    row_offsets = property(
        lambda self: self.output_csr.row_offsets, doc="The same as ``output_csr.row_offsets``."
    )
    in_row_offsets = property(
        lambda self: self.input_csr.row_offsets, doc="The same as ``input_csr.row_offsets``."
    )
    in_edge_ids = property(
        lambda self: self.input_csr.edge_ids, doc="The same as ``input_csr.edge_ids``."
    )
    kernel_row_offsets = property(
        lambda self: self.kernel_csr.row_offsets, doc="The same as ``kernel_csr.row_offsets``."
    )
    kernel_edge_ids = property(
        lambda self: self.kernel_csr.edge_ids, doc="The same as ``kernel_csr.edge_ids``."
    )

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
    source: Coordinates,
    spec: KernelSpec,
    target: Coordinates | None = None,
    convention: str | None = None,
) -> KernelRelation:
    """The set's cached relation for a forward kernel."""
    settled = window_convention(spec, convention)

    def build() -> KernelRelation:
        link = link_down(source, spec, target, settled)
        return KernelRelation(source, link, tap_offsets(spec, settled))

    return source.cached(("_relation", spec, settled), build, target)


def transposed_relation(
    source: Coordinates, spec: KernelSpec, target: Coordinates | None = None
) -> KernelRelation:
    """The same for a transposed kernel. Without a target it exists whatever the set's stride is."""
    if target is None and any(t % s for t, s in zip(source.stride, spec.stride)):
        rows, count = padded_rows(source), len(source)
        key = "_restrided", spec.stride
        source = source.cached(key, lambda: without_padding(rows, spec.stride, count))

    def build() -> KernelRelation:
        return KernelRelation(source, link_up(source, spec, target), tap_offsets(spec, "torch"))

    return source.cached(("_transposed relation", spec), build, target)
