"""LAS, LAZ and COPC, through laspy."""

import copy
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..kernels import Array
from .cloud import PointCloud, check_size

_CHUNK = 1_000_000
# Describes extra bytes with values that the standard field of their name cannot hold.
_STAND_IN = "replaces the standard field"
_LARGEST_LAZ_CHUNK = 2**30  # bytes, once decompressed


def _check_header(file: BinaryIO, size: int) -> None:
    """Counts and lengths that laspy would allocate for, or loop over, unchecked."""
    head = file.read(375)
    if head[:4] != b"LASF" or len(head) < 227:
        raise ValueError("it is truncated, or does not start with a LAS header")
    start, records = struct.unpack_from("<II", head, 96)
    check_size(max(start, 54 * records), size, "the header's records")
    if head[25] >= 4 and len(head) == 375:
        position, count = struct.unpack_from("<QI", head, 235)
        for _ in range(count):
            check_size(position + 60, size, "the extended records")
            file.seek(position + 20)
            position += 60 + struct.unpack("<Q", file.read(8))[0]
            check_size(position, size, "the extended records")
    file.seek(0)


def _check_layers(file: BinaryIO, header: Any, description: bytes, lengths: list[int]) -> None:
    """A LAS 1.4 chunk lists its layers' sizes after its first point and its count."""
    (count,) = struct.unpack_from("<H", description, 32)
    items = struct.iter_unpack("<3H", description[34 : 34 + 6 * count])
    layers = sum({10: 9, 11: 1, 12: 2, 13: 1, 14: size}.get(kind, 0) for kind, size, _ in items)
    start = header.offset_to_point_data + 8
    for length in lengths:
        if layers and length:
            file.seek(start + header.point_format.size + 4)
            sizes = struct.unpack(f"<{layers}I", file.read(4 * layers))
            check_size(sum(sizes), length, "the layers of a chunk")
        start += length


def _check_chunks(path: Path, header: Any, size: int) -> None:
    import lazrs

    with open(path, "rb") as file:
        file.seek(header.offset_to_point_data)
        (table,) = struct.unpack("<q", file.read(8))
        if table == -1:  # written to a pipe: the position comes last
            file.seek(-8, 2)
            (table,) = struct.unpack("<q", file.read(8))
        check_size(table + 8 if table > 0 else size + 1, size, "the compressed points")
        file.seek(table + 4)
        check_size(struct.unpack("<I", file.read(4))[0], size, "the chunks")
        file.seek(header.offset_to_point_data)
        description = bytes(header.vlrs.get("LasZipVlr")[0].record_data)
        layout = lazrs.LazVlr(description)
        chunks = lazrs.read_chunk_table(file, layout)
        check_size(sum(length for _, length in chunks), size, "the compressed points")
        _check_layers(file, header, description, [length for _, length in chunks])
    held = sum(points for points, _ in chunks)
    if header.point_count > held or layout.item_size() != header.point_format.size:
        raise ValueError(f"its header promises {header.point_count} points that it does not hold")
    if max(points for points, _ in chunks) * layout.item_size() > _LARGEST_LAZ_CHUNK:
        raise ValueError("its LAZ chunks are over the limit of 1 GiB each")


def _dimensions(header: Any) -> dict[str, Any]:
    """The dimensions by field name. Extra bytes may differ from another name only in case."""
    found: dict[str, Any] = {}
    for dimension in header.point_format.dimensions:
        name = dimension.name.lower()
        if dimension.description == _STAND_IN and name.removeprefix("extra_") in found:
            found[name.removeprefix("extra_")] = dimension
            continue
        while name in found:
            name = f"extra_{name}"
        found[name] = dimension
    return dict(list(found.items())[3:])


def read(path: Path) -> PointCloud:
    import laspy

    size = path.stat().st_size
    with open(path, "rb") as file:
        _check_header(file, size)
        reader = laspy.open(file, closefd=False)
        header = reader.header
        if not header.are_points_compressed:
            end = header.start_of_first_evlr if header.number_of_evlrs else size
            needed = header.point_count * header.point_format.size
            check_size(needed, end - header.offset_to_point_data, f"{header.point_count} points")
        elif header.point_count:
            _check_chunks(path, header, size)
        dimensions = _dimensions(header)
        positions, parts = [], {name: list[Array]() for name in dimensions}
        # In chunks, so that memory follows the points that really decode.
        chunks = reader.chunk_iterator(_CHUNK) if header.point_count else None
        for chunk in chunks or [laspy.ScaleAwarePointRecord.zeros(0, header=header)]:
            positions.append(np.stack([np.asarray(chunk[axis]) for axis in "xyz"], axis=1))
            for name, dimension in dimensions.items():
                parts[name].append(np.array(chunk[dimension.name]))
    xyz = np.concatenate(positions)
    del positions
    if len(xyz) != header.point_count:
        raise ValueError(f"it is truncated: it holds {len(xyz)} of {header.point_count} points")
    return PointCloud(xyz, {name: np.concatenate(parts.pop(name)) for name in dimensions}, header)


def _new_header(cloud: PointCloud) -> Any:
    import laspy

    header = laspy.LasHeader(version="1.4", point_format=7 if "red" in cloud else 6)
    if len(cloud):
        low, high = cloud.xyz.min(axis=0), cloud.xyz.max(axis=0)
        header.offsets = np.round((low + high) / 2)
        header.scales = np.full(3, 10.0 ** np.ceil(np.log10((np.max(high - low) + 2) / 4e9)))
    return header


def _limits(dimension: Any) -> tuple[int, int]:
    bits = dimension.num_bits // dimension.num_elements
    signed = dimension.kind.name == "SignedInteger"
    return -(2 ** (bits - 1)) * signed, 2 ** (bits - signed) - 1


def _fits(values: Array, dimension: Any) -> bool:
    if dimension.kind.name == "FloatingPoint" or dimension.scales is not None or not values.size:
        return True
    whole = values.dtype.kind in "biu" or (values == np.floor(values)).all()
    low, high = _limits(dimension)
    return bool(whole and low <= values.min().item() and values.max().item() <= high)


def write(file: BinaryIO, cloud: PointCloud, *, compress: bool) -> None:
    import laspy

    if not cloud.finite.all():
        raise ValueError("LAS cannot hold a point that is not finite; use .ply, .pcd or .npz")
    given = isinstance(cloud.header, laspy.LasHeader)
    header = copy.deepcopy(cloud.header) if given else _new_header(cloud)
    for records in (header.vlrs, header.evlrs or []):  # the octree describes the old bytes
        records[:] = [record for record in records if record.user_id != "copc"]
    dimensions = _dimensions(header)
    names = {}
    for name, values in cloud.fields.items():
        dimension = dimensions.get(name.lower())
        usual = values.shape[1:] in ((), (2,), (3,)) and len(name.encode()) <= 32
        if values.dtype.kind not in "biuf" or not (usual or dimension is not None):
            raise ValueError(
                f"LAS cannot hold field {name!r} ({values.dtype} {values.shape}): it takes up "
                "to three numbers a point, under a name of up to 32 bytes; use .npz"
            )
        if dimension is not None and _fits(values, dimension):
            names[name] = dimension.name
            continue
        if dimension is not None and given:
            raise ValueError(
                f"field {name!r} does not fit LAS point format {header.point_format.id}, which "
                f"holds whole numbers within {_limits(dimension)}; use another field name"
            )
        names[name] = name if dimension is None else f"extra_{name}"
        kind = {"b1": "u1", "f2": "f4"}.get(values.dtype.str[1:], values.dtype.str[1:])
        width = "" if values.ndim == 1 else values.shape[1]
        description = "" if dimension is None else _STAND_IN
        header.add_extra_dim(laspy.ExtraBytesParams(names[name], f"{width}{kind}", description))
    with laspy.open(file, "w", header=header, do_compress=compress, closefd=False) as writer:
        for begin in range(0, len(cloud), _CHUNK):
            rows = slice(begin, begin + _CHUNK)
            points = laspy.ScaleAwarePointRecord.zeros(len(cloud.xyz[rows]), header=header)
            try:
                points.x, points.y, points.z = cloud.xyz[rows].T
            except OverflowError:
                raise ValueError(
                    "the points lie outside what the LAS header's scale holds"
                ) from None
            for name, values in cloud.fields.items():
                kind = header.point_format.dimension_by_name(names[name]).kind.name
                points[names[name]] = (
                    values[rows].astype(np.uint8) if kind == "BitField" else values[rows]
                )
            writer.write_points(points)
        if header.evlrs:
            writer.write_evlrs(header.evlrs)
