"""The ways to name an op's output rows."""

from ..core.compat.manager import CoordinateMapKey, named_by
from ..core.links import rows_below
from ..core.records import Form
from ..core.tensor import SparseTensor, sparse
from ..core.types import ArrayLike
from ..core.window import coarser, finer
from ..extend import Coordinates, Link, link_down, link_up

type Target = SparseTensor | Coordinates | CoordinateMapKey | ArrayLike
"""A tensor, a coordinate set, a key of the input's manager, or an array of logical coordinates."""


def target_coordinates(
    source: Coordinates, form: Form, target: Target | None
) -> Coordinates | None:
    if target is None or isinstance(target, Coordinates):
        return target
    if isinstance(target, SparseTensor):
        return target.coordinates
    source.check_dimension(form.spec.dimension, "the kernel")
    stride = (finer if form.upsamples else coarser)(source.stride, form.spec.stride)
    return named_by(target, source, stride)


def _bounded(source: Coordinates, form: Form) -> Coordinates:
    assert form.out_extent is not None
    if form.upsamples:
        return source.reach(form.spec.window("torch"), to_fine=True).within(form.out_extent)
    return rows_below(source, form.spec, form.convention).within(form.out_extent)


def link_of(x: SparseTensor, form: Form, target: Target | None = None) -> Link:
    source = sparse(x).coordinates
    out = target_coordinates(source, form, target)
    if form.extent is not None:
        if source.within(form.extent) is not source:
            raise ValueError(
                f"x has coordinates outside the layer's extent, {form.extent}; crop it first"
            )
        out = out or _bounded(source, form)
    if form.upsamples:
        return link_up(source, form.spec, out)
    return link_down(source, form.spec, out, form.convention)


def tensors_among(*values: object) -> list[SparseTensor]:
    """Those whose batches a result inherits."""
    return [value for value in values if isinstance(value, SparseTensor)]
