"""Finding a scan's labels and sensor values, which each tool names in its own way."""

from collections.abc import Sequence

import numpy as np

from ..kernels import Array, warn
from .cloud import PointCloud
from .roles import LABELS, plain


def named_like(cloud: PointCloud, names: tuple[str, ...]) -> list[str]:
    return [field for name in names for field in cloud.fields if plain(field) == plain(name)]


def _spelling(cloud: PointCloud, name: str) -> str:
    return name if name in cloud else next(iter(named_like(cloud, (name,))), name)


def field_of(cloud: PointCloud, name: str) -> Array:
    """The field of that name, or else of another spelling of it."""
    return cloud[_spelling(cloud, name)]


def has_field(cloud: PointCloud, name: str) -> bool:
    return _spelling(cloud, name) in cloud


def is_withheld(cloud: PointCloud) -> Array:
    """The points that LAS marks as deleted."""
    if not has_field(cloud, "withheld") or (flags := field_of(cloud, "withheld")).ndim != 1:
        return np.zeros(len(cloud), bool)
    return np.asarray(flags == 1)


def is_label_name(name: str) -> bool:
    return plain(name) in LABELS


def label_fields(cloud: PointCloud) -> list[str]:
    """Those with a usual name for labels, the likeliest first."""
    return named_like(cloud, LABELS)


def default_label_field(cloud: PointCloud) -> str:
    if found := label_fields(cloud):
        return found[0]
    if not cloud.fields:
        raise ValueError("it has positions only, and no labels")
    raise ValueError(
        f"no field looks like labels among {', '.join(cloud.fields)}; name one with `label_field`"
    )


def _label_source(cloud: PointCloud, field: str) -> str:
    """The field itself; a scan that lacks one of the usual names may have another."""
    if field not in cloud and is_label_name(field) and (found := label_fields(cloud)):
        return found[0]
    return _spelling(cloud, field)


def refuse_labels_as_feature(cloud: PointCloud, field: str, features: Sequence[str]) -> None:
    source = _label_source(cloud, field).lower()
    if field in features or source in (_spelling(cloud, name).lower() for name in features):
        raise ValueError(f"the label field {source!r} cannot also be a feature")


def labels_of(cloud: PointCloud, field: str, quiet: bool = False) -> Array:
    """A label field as integers. NaN, which is how some tools leave a point unlabelled, is -1."""
    if (source := _label_source(cloud, field)) != field and not quiet:
        warn(f"a scan without {field!r} gives its labels from {source!r}")
    labels = cloud[source][:, 0] if cloud[source].shape[1:] == (1,) else cloud[source]
    if labels.dtype.kind == "f":
        labels = np.where(np.isnan(labels), -1, labels)
    if (
        labels.ndim != 1
        or labels.dtype.kind not in "biuf"
        or not (np.abs(labels) < 2**53).all()
        or (labels % 1).any()
    ):
        raise ValueError(f"label field {source!r} must hold one whole number per point")
    return labels.astype(np.int64) if labels.dtype.kind in "bf" else labels
