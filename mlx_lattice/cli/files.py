"""``info`` and ``convert``, which go through a scan a chunk at a time."""

import argparse
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ..io import PointCloud, find_scans, read_chunks, write_chunks
from ..io.chunks import Repeatable
from ..io.fields import default_label_field, labels_of
from ..io.formats import known_suffix
from ..io.units import metres_per_unit
from ..kernels import Array
from ..ops.spacing import patch_around, point_spacing, voxel_size_for
from .options import check_output, reading_options


def _with_ends(ends: Array | None, values: Array) -> Array | None:
    """The lowest and the highest so far."""
    usable = values[np.isfinite(values)] if values.dtype.kind in "biuf" else values[:0]
    if not usable.size:
        return ends
    seen = np.array([usable.min(), usable.max(), *(() if ends is None else ends)])
    return np.array([seen.min(), seen.max()])


def _from_header(cloud: PointCloud) -> dict[str, Any]:
    record: dict[str, Any] = {}
    if hasattr(header := cloud.header, "point_format"):
        record["las"] = f"version {header.version}, point format {header.point_format.id}"
    if crs := cloud.crs:
        record["crs"] = crs.name
    if units := {axis: unit.name for axis, unit in cloud.units._asdict().items() if unit}:
        record["units"] = units
    return record


def _describe(chunks: Iterable[PointCloud]) -> dict[str, Any]:
    record: dict[str, Any] = {"points": 0, "finite_points": 0}
    ends: dict[str, Any] = {}
    patch, centre, classes = np.zeros((0, 3)), None, Counter[int]()
    for cloud in chunks:
        xyz = cloud.xyz[cloud.finite]
        record["points"] += len(cloud)
        record["finite_points"] += len(xyz)
        for name, values in (*zip("xyz", xyz.T), *cloud.fields.items()):
            ends[name] = _with_ends(ends.get(name), values)
        if len(xyz):
            centre = xyz[len(xyz) // 2].copy() if centre is None else centre
            patch = patch_around(np.concatenate([patch, xyz]), centre)
        with suppress(ValueError):  # it has no labels
            codes, counts = np.unique_counts(labels_of(cloud, default_label_field(cloud)))
            classes.update(dict(zip(codes.tolist(), counts.tolist())))
    if len(patch):
        record |= dict(zip(("min", "max"), np.transpose([ends[axis] for axis in "xyz"]).tolist()))
        with suppress(ValueError):  # it is in degrees, or has too few points
            scale = metres_per_unit(cloud, None)
            spacing = point_spacing(patch if scale is None else patch * scale)
            record["suggested_voxel_size"] = list(voxel_size_for(spacing))
    record |= _from_header(cloud)
    record["fields"] = {
        name: str(values.dtype)
        + ("" if ends[name] is None else ", {!s} to {!s}".format(*ends[name]))
        for name, values in cloud.fields.items()
    }
    if classes and classes.total() == record["points"]:
        record["classes"] = {str(code): classes[code] for code in sorted(classes)}
    return record


def _show(record: dict[str, Any]) -> None:
    for key, value in record.items():
        lines = (
            [f"\n  {k}: {v}" for k, v in value.items()]
            if isinstance(value, dict)
            else [f" {value}"]
        )
        print(f"{key.replace('_', ' ')}:{''.join(lines)}")


def info_command(arguments: argparse.Namespace) -> None:
    for number, scan in enumerate(find_scans(arguments.scan)):
        record = {} if scan == arguments.scan else {"scan": str(scan)}
        record |= _describe(read_chunks(scan, **reading_options(arguments)))
        if arguments.json:
            print(json.dumps(record))
        else:
            print(end="\n" if number else "")
            _show(record)


def convert_command(arguments: argparse.Namespace) -> None:
    known_suffix(arguments.out)
    check_output(arguments)
    chunks = read_chunks(arguments.scan, **reading_options(arguments))

    def chosen() -> Iterator[PointCloud]:
        for chunk in chunks:
            if arguments.fields:
                names = [name.lower() for name in arguments.fields]
                chunk.fields = {name: chunk[name] for name in names if name not in ("", *"xyz")}
            yield chunk

    # The source is not lost, unless it is the file that is replaced.
    in_place = arguments.out.exists() and arguments.out.samefile(arguments.scan)
    write_chunks(arguments.out, Repeatable(chosen), lossy=not in_place)
    print(f"Wrote {arguments.out}")
