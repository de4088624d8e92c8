"""``.bin`` sweeps: bare rows of float32, with their labels in another file."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ..clouds.cloud import PointCloud
from ..clouds.roles import NORMAL, fields_in_role
from ..kernels import Array, warn
from ..storage.files import replacing
from .chunks import POINTS, Chunks
from .columns import conventional_names, from_unnamed, whole_within
from .layouts.semantic_kitti import in_velodyne, label_files, labels_of_sweep
from .options import ReadOptions
from .records import fits_float32, holds, precision_of

_LABELS = ("label", "instance")
_SAMPLE = 2**16  # values


class Header(NamedTuple):
    """The names of a sweep's columns after x, y and z."""

    columns: tuple[str, ...]


def _is_nuscenes(path: Path) -> bool:
    return path.name.lower().endswith(".pcd.bin")


def _names(path: Path, sample: Array, width: int) -> list[str]:
    columns = list(sample[: len(sample) // width * width].reshape(-1, width).T)
    if width == 5 and _is_nuscenes(path):
        return ["x", "y", "z", "intensity", "ring"]
    return conventional_names(columns, ".bin")


def _has_fields(path: Path, sample: Array, width: int) -> bool:
    """Whether each column after the third is plainly no position."""
    columns = sample[: len(sample) // width * width].reshape(-1, width).T
    return all(
        name in NORMAL or ((values >= 0) & (values <= 1)).all() or whole_within([values], 65535)
        for name, values in zip(_names(path, sample, width)[3:], columns[3:])
    )


def _width(path: Path, labels: Path | None, sample: Array) -> int:
    total, words = path.stat().st_size // 4, labels.stat().st_size // 4 if labels else 0
    if _is_nuscenes(path) or not total:
        return 5 if _is_nuscenes(path) else 4
    sizes = np.abs(sample[::2][sample[::2] != 0])  # float64's low halves, and no packed colour
    if np.count_nonzero((sizes < 1e-15) | (sizes > 1e12)) > 0.25 * len(sizes):
        raise ValueError("it is not a sweep: its bytes are not float32 positions")
    widths = [width for width in range(4, 8) if not total % width]
    fitting = [width for width in widths if _has_fields(path, sample, width)]
    if len(fitting) == 1 and not ((sample >= 0) & (sample <= 1)).all():
        return fitting[0]
    if words and total % words == 0 and total // words >= 3:
        return total // words if total // words < 12 else total // words // 4
    if in_velodyne(path) and total % 4 == 0:
        return 4
    raise ValueError(
        "it is truncated, or ambiguous in how many columns it has; name them, as in "
        "`columns='x,y,z,intensity'`"
    )


def read(path: Path, options: ReadOptions, points: int | None) -> Iterator[PointCloud]:
    size, labels = path.stat().st_size, labels_of_sweep(path)
    sample = np.fromfile(path, "<f4", _SAMPLE)
    with np.errstate(invalid="ignore"):
        width = options.width or _width(path, labels, sample)
        count, odd = divmod(size, 4 * width)
        if odd:
            raise ValueError(
                f"it is truncated, or not a sweep: {size} bytes are not rows of {width} floats"
            )
        names = options.names or _names(path, sample, width)
    if labels and labels.stat().st_size not in (count, 4 * count):
        raise ValueError(f"{labels.name} does not hold one label for each of its {count} points")
    for begin in range(0, max(count, 1), points or POINTS):
        rows = min(points or POINTS, count - begin)
        values = np.fromfile(path, "<f4", rows * width, offset=4 * width * begin)
        cloud = from_unnamed(list(values.reshape(rows, width).T), names, options)
        cloud = replace(cloud, header=Header(tuple(cloud.fields)))
        if labels and labels.stat().st_size == 4 * count:
            halves = np.fromfile(labels, "<u2", 2 * rows, offset=4 * begin).reshape(rows, 2)
            cloud.fields |= dict(zip(_LABELS, np.ascontiguousarray(halves.T)))
        elif labels:
            cloud.fields["label"] = np.fromfile(labels, np.uint8, rows, offset=begin)
        yield cloud


def _columns_for(cloud: PointCloud, path: Path) -> tuple[str, ...]:
    """Those that it was read with, or else the layout in use that holds the most."""
    if _is_nuscenes(path):
        return ("intensity", "ring")
    if isinstance(cloud.header, Header) and set(cloud.fields) <= {*cloud.header.columns, *_LABELS}:
        return cloud.header.columns
    triple = fields_in_role(cloud.fields, "colour") or fields_in_role(cloud.fields, "normals")
    return ("intensity", *triple) if "intensity" in cloud or not triple else triple


def places(cloud: PointCloud, path: Path) -> tuple[str, ...]:
    held = {cloud.field_name(name) for name in (*_columns_for(cloud, path), *_LABELS)}
    return tuple(name for name, values in cloud.fields.items() if name in held and values.ndim == 1)


def _label_file_for(path: Path, labelled: bool) -> Path | None:
    beside = path.with_suffix(".label")
    if labelled and in_velodyne(path) and (truth := label_files(path)[1]):
        raise ValueError(f"its labels would compete with {truth}; write it to another folder")
    if not labelled and beside.exists():
        raise ValueError(f"{beside} would pass for this sweep's labels; remove it")
    return beside if labelled else None


def _check_names(chunks: Chunks, names: tuple[str, ...], rows: Array) -> None:
    """The file does not hold them, so its values must tell them."""
    found = _names(chunks.path, rows.ravel()[:_SAMPLE], rows.shape[1])[3:]
    if any(name.startswith("column_") for name in found):
        chunks.lose(f"the names {', '.join(names)}, which its values do not tell", names)


def write(file: BinaryIO, chunks: Chunks) -> None:
    path, precision = chunks.path, precision_of(chunks.first.xyz)
    names, rounded = _columns_for(chunks.first, path), set[str]()
    beside = _label_file_for(path, any(name in chunks.first for name in _LABELS))
    with ExitStack() as stack:
        labels = stack.enter_context(replacing(beside, tidies=True)) if beside else None
        for chunk in chunks:
            if not fits_float32(chunk.xyz, precision):
                chunks.lose("the precision of its positions, since a sweep is float32")
            zeros = np.zeros(len(chunk), np.uint16)
            columns = dict.fromkeys((*names, *_LABELS), zeros)
            columns |= {name: chunk[name] for name in columns if name in chunk}
            halves = [columns.pop(name) if name not in names else zeros for name in _LABELS]
            if not all(holds(zeros.dtype, half) for half in halves):
                raise ValueError("a .label file holds labels and instances from 0 to 65535")
            rounded |= {name for name in names if not holds(np.dtype("f4"), columns[name])}
            rows = np.column_stack([chunk.xyz, *columns.values()]).astype("<f4")
            if not (file.tell() or isinstance(chunk.header, Header)) and len(rows):
                _check_names(chunks, names, rows)
            file.write(rows.tobytes())
            if labels:
                labels.write(np.stack(halves, axis=1).astype("<u2").tobytes())
        file.flush()  # so that a full disk stops the labels too
    for name in sorted(rounded):
        warn(f"field {name!r} is rounded to the float32 of a .bin sweep")
