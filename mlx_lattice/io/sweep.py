"""``.bin`` sweeps: bare rows of float32, with their labels in another file."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ..kernels import Array, warn
from ..storage.files import replacing
from .chunks import POINTS, Chunks
from .cloud import PointCloud
from .colour import RGB, has_colour
from .columns import NORMAL, conventional_names, from_unnamed, whole_within
from .layouts.semantic_kitti import in_velodyne, label_files, labels_of_sweep
from .options import ReadOptions
from .records import holds, not_numbers
from .sweep_layout import guess_width, refuse_other_data

_LABELS = ("label", "instance")
_SAMPLE = 2**16  # values


class Header(NamedTuple):
    """The names of a sweep's columns after x, y and z."""

    columns: tuple[str, ...]


def _is_nuscenes(path: Path) -> bool:
    return path.name.lower().endswith(".pcd.bin")


def _width(path: Path, labels: Path | None, sample: Array) -> int:
    total = path.stat().st_size // 4
    if _is_nuscenes(path) or not total:
        return 4 + _is_nuscenes(path)
    refuse_other_data(sample)
    try:
        return guess_width(sample, total)
    except ValueError:
        words = labels.stat().st_size // 4 if labels else 0
        if words and total % words == 0 and total // words >= 3:
            return total // words if total // words < 12 else total // words // 4
        if in_velodyne(path) and total % 4 == 0:
            return 4
        raise


def _names(path: Path, sample: Array, width: int) -> list[str]:
    columns = list(sample[: len(sample) // width * width].reshape(-1, width).T)
    if width == 5 and (_is_nuscenes(path) or whole_within(columns[4:], 255)):
        return ["x", "y", "z", "intensity", "ring"]
    return conventional_names(columns, ".bin")


def read(path: Path, options: ReadOptions, points: int | None) -> Iterator[PointCloud]:
    size, labels, sample = (
        path.stat().st_size,
        labels_of_sweep(path),
        np.fromfile(path, "<f4", _SAMPLE),
    )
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
    if "ring" in cloud:
        return ("intensity", "ring")
    triple = RGB if has_colour(cloud) else NORMAL if all(n in cloud for n in NORMAL) else ()
    return ("intensity",) * ("intensity" in cloud or not triple) + triple


def unheld(cloud: PointCloud, path: Path) -> list[str]:
    held = {cloud.field_name(name) for name in (*_columns_for(cloud, path), *_LABELS)}
    odd = not_numbers(cloud.fields)
    return [n for n, values in cloud.fields.items() if n not in held or values.ndim > 1 or n in odd]


def _label_file_for(path: Path, labelled: bool) -> Path | None:
    beside = path.with_suffix(".label")
    if labelled and in_velodyne(path) and (truth := label_files(path)[1]):
        raise ValueError(f"its labels would compete with {truth}; write it to another folder")
    if not labelled and beside.exists():
        raise ValueError(f"{beside} would pass for this sweep's labels; remove it")
    return beside if labelled else None


def write(file: BinaryIO, chunks: Chunks, path: Path) -> None:
    names, rounded = _columns_for(chunks.first, path), set[str]()
    beside = _label_file_for(path, any(name in chunks.first for name in _LABELS))
    with ExitStack() as stack:
        labels = stack.enter_context(replacing(beside)) if beside else None
        for chunk in chunks:
            with np.errstate(all="ignore"):
                if (np.abs(chunk.xyz.astype(np.float32) - chunk.xyz) > 1e-3).any():
                    raise ValueError(
                        "a .bin sweep is float32, which would move these points; use .ply or .npz"
                    )
            zeros = np.zeros(len(chunk), np.uint16)
            columns = dict.fromkeys((*names, *_LABELS), zeros)
            columns |= {name: chunk[name] for name in columns if name in chunk}
            halves = [columns.pop(name) if name not in names else zeros for name in _LABELS]
            if not all(holds(zeros.dtype, half) for half in halves):
                raise ValueError("a .label file holds labels and instances from 0 to 65535")
            rounded |= {name for name in names if not holds(np.dtype("f4"), columns[name])}
            file.write(np.column_stack([chunk.xyz, *columns.values()]).astype("<f4").tobytes())
            if labels:
                labels.write(np.stack(halves, axis=1).astype("<u2").tobytes())
        file.flush()  # so that a full disk stops the labels too
    for name in sorted(rounded):
        warn(f"field {name!r} is rounded to the float32 of a .bin sweep")
