"""Which input rows each output row of a convolution or pooling reads, and by which tap."""

from typing import NamedTuple

from ..kernels import Table
from .conventions import window_convention
from .coordinates import Coordinates
from .types import Axes, AxesLike
from .window import KernelSpec, coarser, finer


class Link(NamedTuple):
    """The geometry of one convolution or pooling: its ``out`` coordinates and its ``table``."""

    out: Coordinates
    table: Table


def _checked(target: Coordinates, stride: Axes) -> Coordinates:
    target.check_dimension(len(stride), "the input")
    if target.stride != stride:
        raise ValueError(f"the target coordinates must have stride {stride}, got {target.stride}")
    return target


def _check_arguments(source: Coordinates, spec: KernelSpec, target: Coordinates | None) -> None:
    for rows in (source, source if target is None else target):
        if not isinstance(rows, Coordinates):
            raise ValueError(
                f"expected Coordinates, as in x.coordinates, got {type(rows).__name__}"
            )
    if not isinstance(spec, KernelSpec):
        raise ValueError(f"spec must be a KernelSpec, got {type(spec).__name__}")
    source.check_dimension(spec.dimension, "the kernel")


def rows_below(source: Coordinates, spec: KernelSpec, convention: str) -> Coordinates:
    """A forward kernel's own output rows."""
    window = spec.window(convention)
    if convention == "lattice" or window.tiles:
        return source if max(spec.stride) == 1 else source.parents(spec.stride)
    return source.reach(window, to_fine=False)


def link_down(
    source: Coordinates,
    spec: KernelSpec,
    target: Coordinates | None = None,
    convention: str | None = None,
    *,
    extent: AxesLike | None = None,
) -> Link:
    """The geometry of a forward kernel. It is cached on the coordinates.

    Args:
        source: The input rows, such as ``x.coordinates``.
        spec: The kernel. With an odd size and the defaults, the output rows are ``source``.
        target: The output rows, if not the convention's own.
        convention: ``'lattice'`` centres odd axes and gives the rows ``floor(c / stride)``.
            ``'torch'`` starts the window at the site and gives every site that it reaches.
            Without one it is ``'lattice'``, or an error where that would shift or skip rows.
        extent: The size of the output grid. The convention's own rows outside it are left out.
    """
    _check_arguments(source, spec, target)
    convention = window_convention(spec, convention)
    window = spec.window(convention)
    if target is None:
        out = rows_below(source, spec, convention)
        out = out if extent is None else out.within(extent)
    else:
        out = _checked(target, coarser(source.stride, spec.stride))
    return Link(out, out.table_from(source, window))


def link_up(source: Coordinates, spec: KernelSpec, target: Coordinates | None = None) -> Link:
    """The geometry of a transposed kernel. It is cached on the coordinates.

    Args:
        source: The input rows, such as ``x.coordinates``. Their stride must be divisible by the
            kernel's.
        spec: The kernel.
        target: The output rows, if not every site that the kernel reaches.
    """
    _check_arguments(source, spec, target)
    window = spec.window("torch")
    if target is None:
        out = source.reach(window, to_fine=True)
    else:
        out = _checked(target, finer(source.stride, spec.stride))
    table = source.table_from(out, window)
    return Link(out, table if table.neighbours is None else table.inverse)
