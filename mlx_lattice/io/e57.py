"""E57, through the libE57Format that pye57 wraps (extra ``e57``)."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..clouds.cloud import PointCloud
from ..clouds.crs import METRE, Units, frame_in_text
from ..clouds.description import Description, Range
from ..clouds.roles import RGB, fields_in_role, plain, shares
from ..core.extras import from_extra
from ..kernels import Array
from .chunks import Chunks
from .options import ReadOptions
from .records import holds
from .stations import Header, Station, merged, parted

NAMES = r"(?a)(?!_$)[A-Za-z_][-. \w]*"

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_STATES = {_CARTESIAN: "cartesianInvalidState", _SPHERICAL: "sphericalInvalidState"}
_FIELDS = {
    "intensity": "intensity",
    **{f"color{name.title()}": name for name in RGB},
    **{f"nor:normal{axis.upper()}": f"n{axis}" for axis in "xyz"},
    "rowIndex": "row",
    "columnIndex": "column",
    "returnIndex": "return_index",
    "returnCount": "return_count",
    "timeStamp": "time",
    "isIntensityInvalid": "intensity_invalid",
    "isColorInvalid": "color_invalid",
    "isTimeStampInvalid": "time_invalid",
}
_EXTENSIONS = {
    "nor": "http://www.libe57.org/E57_NOR_surface_normals.txt",
    "lattice": "urn:mlx-lattice",
}
_LIMITS = {"colour": "colorLimits", "intensity": "intensityLimits"}
_STANDARD = {name: key for key, name in _FIELDS.items()}
_WRITTEN = {"guid", "name", "pose", "points", "cartesianBounds", "indexBounds", *_LIMITS.values()}
_BLOCK = 2**18  # points

_library = partial(from_extra, "pye57.libe57", "e57", "an E57 file")


@contextmanager
def _opened(path: Path | str, mode: str) -> Iterator[Any]:
    image = _library().ImageFile(str(path), mode)
    try:
        yield image
    except BaseException:
        image.cancel()
        raise
    image.close()


def _carriers(types: dict[str, np.dtype[Any]], points: int) -> dict[str, Array]:
    """Room for a block of each field, in the two types that the library converts exactly."""
    size = min(max(points, 1), _BLOCK)
    return {name: np.zeros(size, "d" if kind.kind == "f" else "q") for name, kind in types.items()}


def _buffers(image: Any, arrays: dict[str, Array]) -> Any:
    buffers = _library().VectorSourceDestBuffer()
    for name, array in arrays.items():
        buffers.append(_library().SourceDestBuffer(image, name, array, len(array), True, True))
    return buffers


def _value(node: Any, path: str, default: Any) -> Any:
    if not node.isDefined(path):
        return default
    for name in path.split("/"):
        node = node[name]
    return node.scaledValue() if hasattr(node, "scaledValue") else node.value()


def _station(scan: Any) -> Station:
    from pyquaternion import Quaternion

    turn = [_value(scan, f"pose/rotation/{part}", float(part == "w")) for part in "wxyz"]
    pose = Quaternion(turn if any(turn) else [1, 0, 0, 0]).transformation_matrix
    pose[:3, 3] = [_value(scan, f"pose/translation/{axis}", 0.0) for axis in "xyz"]
    return Station(pose, _value(scan, "name", ""))


def _types(points: Any) -> dict[str, np.dtype[Any]]:
    """For each numeric field of the records, the smallest type that holds its declared range."""
    e57, types = _library(), {}
    prototype = e57.StructureNode(points.prototype())
    kind: np.dtype[Any]
    for node in (prototype[i] for i in range(prototype.childCount())):
        if isinstance(node, e57.IntegerNode):
            kinds = (np.iinfo(k) for k in ("u1", "i1", "u2", "i2", "u4", "i4", "i8"))
            kind = next(
                k.dtype for k in kinds if k.min <= node.minimum() and node.maximum() <= k.max
            )
        elif isinstance(node, e57.FloatNode | e57.ScaledIntegerNode):
            single = isinstance(node, e57.FloatNode) and node.precision() == e57.E57_SINGLE
            kind = np.dtype("f4" if single else "f8")
        else:
            continue
        types[node.elementName()] = kind
    return types


def _columns(image: Any, points: Any) -> dict[str, Array]:
    types, count = _types(points), points.childCount()
    parts = {name: [np.zeros(0, kind)] for name, kind in types.items()}
    if count:
        arrays = _carriers(types, count)
        reader = points.reader(_buffers(image, arrays))
        try:
            while done := reader.read():
                count -= done
                for name, array in arrays.items():
                    parts[name].append(array[:done].astype(types[name]))
        finally:
            reader.close()
    if count:
        raise ValueError(f"it is truncated: a scan lacks {count} of its points")
    return {name: np.concatenate(parts.pop(name)) for name in types}


def _scan(columns: dict[str, Array]) -> PointCloud:
    if not (system := next((s for s in _STATES if columns.keys() >= set(s)), None)):
        raise ValueError("a scan has neither Cartesian nor spherical coordinates")
    a, b, c = (columns[name].astype(np.float64) for name in system)
    if system == _SPHERICAL:
        with np.errstate(invalid="ignore"):
            a, b, c = a * np.cos(c) * np.cos(b), a * np.cos(c) * np.sin(b), a * np.sin(c)
    xyz = np.stack([a, b, c], axis=1)
    if _STATES[system] in columns:
        xyz[columns[_STATES[system]] != 0] = np.nan
    geometry = {*_CARTESIAN, *_SPHERICAL, *_STATES.values()}
    others = {key: values for key, values in columns.items() if key not in geometry}
    names = (_FIELDS.get(key, key.split(":")[-1].lower()) for key in others)
    return PointCloud(xyz, dict(zip(names, others.values())))


def _ranges(nodes: list[Any], scans: list[PointCloud]) -> dict[str, tuple[Any, Range | None]]:
    """By role. Scans whose limits differ are changed to fractions of them."""
    ranges: dict[str, tuple[Any, Range | None]] = {}
    for role, group in _LIMITS.items():
        key = f"{group}/{'colorRed' if role == 'colour' else role}"
        found = []
        for node, scan in zip(nodes, scans):
            low, high = (_value(node, key + end, np.nan) for end in ("Minimum", "Maximum"))
            if fields_in_role(scan.fields, role):
                limits = (low, high) if 0 < high - low < np.inf else scan.roles[role].range
                found.append((scan, scan.roles[role].fields, limits))
        if len({(scan[names[0]].dtype, limits) for scan, names, limits in found}) == 1:
            scan, names, limits = found[0]
            ranges[role] = scan[names[0]].dtype, limits
        elif len({limits for *_, limits in found}) > 1:
            for scan, names, limits in found:
                if not limits:
                    raise ValueError(f"its scans' {role} is on several scales, and one is unknown")
                scan.fields |= {name: shares(scan[name], limits) for name in names}
    return ranges


def read(path: Path, options: ReadOptions) -> PointCloud:
    with _opened(path, "r") as image:
        root = image.root()
        count = root["data3D"].childCount() if root.isDefined("data3D") else 0
        nodes = [root["data3D"][i] for i in range(count)]
        scans = [_scan(_columns(image, node["points"])) for node in nodes]
        unread = ["images"] if root.isDefined("images2D") and root["images2D"].childCount() else []
        parts = {node[i].elementName() for node in nodes for i in range(node.childCount())}
        unread += sorted(parts - _WRITTEN)
        told = frame_in_text(_value(root, "coordinateMetadata", ""))
        frame = told._replace(units=Units(METRE, METRE))
        described = Description(frame, _ranges(nodes, scans), unread=tuple(unread))
        return replace(merged(scans, Header(tuple(map(_station, nodes)))), description=described)


def _structure(image: Any, children: dict[str, Any], into: Any = None) -> Any:
    e57 = _library()
    node = e57.StructureNode(image) if into is None else into
    makers = {str: e57.StringNode, int: e57.IntegerNode, float: e57.FloatNode}
    for name, child in children.items():
        child = _structure(image, child) if isinstance(child, dict) else child
        node.set(name, makers[type(child)](image, child) if type(child) in makers else child)
    return node


def _prototype(image: Any, name: str, values: Array) -> Any:
    e57 = _library()
    if values.dtype.kind == "f":
        precision = e57.E57_DOUBLE if values.itemsize == 8 else e57.E57_SINGLE
        return e57.FloatNode(image, 0.0, precision)
    if not holds(np.dtype("i8"), values):
        raise ValueError(f"this format has no type that holds field {name!r} ({values.dtype})")
    limits = np.iinfo("i8" if values.itemsize == 8 else values.dtype)
    highest = 2 if name in _STATES.values() else int(limits.max)
    return e57.IntegerNode(image, 0, int(limits.min), highest)


def _ends(pairs: dict[str, Any]) -> dict[str, Any]:
    return {
        name + end: own
        for name, pair in pairs.items()
        for end, own in zip(("Minimum", "Maximum"), pair)
    }


def _bounds(scan: PointCloud, ranges: dict[str, Range | None]) -> dict[str, Any]:
    """Its limits, its box and its grid."""
    found = {}
    for role, limits in ranges.items():
        if limits and (names := fields_in_role(scan.fields, role)):
            is_whole = scan[names[0]].dtype.kind != "f" and not np.mod(limits, 1).any()
            pair = tuple(map(int if is_whole else float, limits))
            found[_LIMITS[role]] = _ends({_STANDARD[plain(name)]: pair for name in names})
    xyz = scan.xyz[scan.finite]
    if len(xyz):
        corners = xyz.min(axis=0).tolist(), xyz.max(axis=0).tolist()
        found["cartesianBounds"] = _ends(dict(zip("xyz", zip(*corners))))
        if indices := [n for n in ("row", "column") if n in scan and scan[n].dtype.kind in "iu"]:
            spans = {name: (int(scan[name].min()), int(scan[name].max())) for name in indices}
            found["indexBounds"] = _ends(spans)
    return found


def _write_scan(
    image: Any, station: Station, scan: PointCloud, ranges: dict[str, Range | None]
) -> None:
    from pyquaternion import Quaternion

    e57, known = _library(), [n for role in _LIMITS for n in fields_in_role(scan.fields, role)]
    columns = dict(zip(_CARTESIAN, np.where(scan.finite[:, None], scan.xyz, 0).T))
    columns[_STATES[_CARTESIAN]] = 2 * (~scan.finite).astype(np.uint8)
    for name, values in list(scan.columns().items())[3:]:
        word = plain(name) if name in known else name.lower().replace(" ", "_")
        columns[_STANDARD.get(word, f"lattice:{word}")] = values
    nodes = {name: _prototype(image, name, values) for name, values in columns.items()}
    prototype = _structure(image, nodes)
    points = e57.CompressedVectorNode(image, prototype, e57.VectorNode(image, True))
    turn = Quaternion(matrix=station.pose[:3, :3]).elements.tolist()
    pose = {
        "rotation": dict(zip("wxyz", turn)),
        "translation": dict(zip("xyz", station.pose[:3, 3].tolist())),
    }
    named = {"guid": f"{{{uuid.uuid4()}}}", "name": station.name, "pose": pose, "points": points}
    image.root()["data3D"].append(_structure(image, named | _bounds(scan, ranges)))
    arrays = _carriers({name: values.dtype for name, values in columns.items()}, len(scan))
    writer = points.writer(_buffers(image, arrays))
    try:
        for begin in range(0, max(len(scan), 1), _BLOCK):
            count = min(_BLOCK, len(scan) - begin)
            for name, values in columns.items():
                arrays[name][:count] = values[begin : begin + count]
            writer.write(count)
    finally:
        writer.close()


def _is_rigid(station: Station) -> bool:
    turn = station.pose[:3, :3]
    return np.allclose(turn @ turn.T, np.eye(3), rtol=0, atol=1e-12) and np.linalg.det(turn) > 0


def write(file: BinaryIO, chunks: Chunks) -> None:
    ranges = {role: chunks.range_of(role) for role in _LIMITS}
    e57, cloud = _library(), chunks.whole()
    with _opened(file.name, "w") as image:
        for prefix, address in {"": e57.E57_V1_0_URI, **_EXTENSIONS}.items():
            image.extensionsAdd(prefix, address)
        about = {"formatName": "ASTM E57 3D Imaging Data File", "guid": f"{{{uuid.uuid4()}}}"}
        about |= {"coordinateMetadata": cloud.frame.wkt()}
        lists = {name: e57.VectorNode(image, True) for name in ("data3D", "images2D")}
        _structure(image, {**about, "versionMajor": 1, "versionMinor": 0, **lists}, image.root())
        for station, scan in parted(cloud):
            if not _is_rigid(station):  # PTX rounds its matrices, and no quaternion is that one
                shift = np.eye(4)
                shift[:3, 3] = station.pose[:3, 3]
                scan.xyz, station = scan.xyz @ station.pose[:3, :3].T, Station(shift, station.name)
            _write_scan(image, station, scan, ranges)
