"""``info`` and ``convert``, which go through a scan a chunk at a time."""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..clouds.cloud import range_of
from ..clouds.fields import default_label_field, labels_of
from ..clouds.units import metres_per_unit
from ..io import PointCloud, find_scans, read_chunks, write_chunks
from ..io.chunks import Repeatable
from ..io.problems import naming
from ..io.targets import targets_in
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


def _declared(cloud: PointCloud) -> dict[str, Any]:
    record: dict[str, Any] = {}
    if version := cloud.description.version:
        record["las"] = version
    if model := cloud.description.model:
        record["labelled_by"] = f"{model.name} {model.checksum[:12]}".strip()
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
    record |= _declared(cloud)
    record["fields"] = {
        name: str(values.dtype)
        + ("" if ends[name] is None else ", {!s} to {!s}".format(*ends[name]))
        for name, values in cloud.fields.items()
    }
    spans = {name: np.zeros(2) if ends[name] is None else ends[name] for name in cloud.fields}
    extremes = [PointCloud(np.zeros((2, 3)), spans)]
    roles = cloud.roles
    ranges = {role: range_of(role, cloud, extremes) for role in roles}
    record["roles"] = {
        role: ", ".join(own.fields)
        + ("; {:g} to {:g}".format(*limits) if (limits := ranges[role]) else "")
        for role, own in roles.items()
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


def _for_each(scans: list[Path], work: Callable[[Path], None]) -> None:
    """A scan that fails does not stop the others."""
    failures = []
    for scan in scans:
        try:
            work(scan)
        except ValueError as error:
            failures.append(str(error))
    if failures:
        count = f"{len(failures)} of {len(scans)} scans failed: " if len(scans) > 1 else ""
        raise ValueError(count + "; ".join(failures))


def info_command(arguments: argparse.Namespace) -> None:
    scans = find_scans(arguments.scan)

    def tell(scan: Path) -> None:
        record = {} if scan == arguments.scan else {"scan": str(scan)}
        record |= _describe(read_chunks(scan, **reading_options(arguments)))
        if arguments.json:
            print(json.dumps(record))
        else:
            print(end="" if scan == scans[0] else "\n")
            _show(record)

    _for_each(scans, tell)


def _convert(scan: Path, out: Path, arguments: argparse.Namespace) -> None:
    chunks = read_chunks(scan, **reading_options(arguments))

    def chosen() -> Iterator[PointCloud]:
        for chunk in chunks:
            if arguments.fields:
                names = [name.lower() for name in arguments.fields]
                chunk.fields = {name: chunk[name] for name in names if name not in ("", *"xyz")}
            yield chunk

    with naming(scan):
        write_chunks(out, Repeatable(chosen), lossy=arguments.lossy)
    print(f"Wrote {out}")


def convert_command(arguments: argparse.Namespace) -> None:
    targets = targets_in(arguments.scan, arguments.out, arguments.format)
    for target in targets.values():
        check_output(argparse.Namespace(out=target, overwrite=arguments.overwrite))
    _for_each(list(targets), lambda scan: _convert(scan, targets[scan], arguments))
