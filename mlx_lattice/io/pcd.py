"""PCL's PCD, as PCL itself reads and writes it."""

import io
import math
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ..clouds.cloud import PointCloud
from ..clouds.description import Description, Range, as_comments, in_comments, notes_for, with_notes
from ..clouds.roles import RGB, fields_in_role, in_16_bits
from ..kernels import Array, warn
from .chunks import Chunks
from .columns import from_columns
from .encoding import decode
from .options import ReadOptions
from .problems import check_size
from .records import (
    COLOUR_SHIFTS,
    MOST_DECIMALS,
    Type,
    as_records,
    colour_words,
    decimals_of,
    fits_float32,
    precision_of,
    typed_rows,
    unpacked_colour,
    usual_type,
)

_KEYS = ("FIELDS", "SIZE", "TYPE", "COUNT", "WIDTH", "HEIGHT", "POINTS", "DATA")
_TYPES = {"f4", "f8", *(kind + size for kind in "iu" for size in "1248")}
_PADDING = "_"
_LZF_BEST_RATIO = 90
_MOST_BYTES = 2**30  # of a point


class Header(NamedTuple):
    """The grid of an organized cloud, and the sensor's position and quaternion."""

    width: int
    height: int
    viewpoint: tuple[float, ...] = (0, 0, 0, 1, 0, 0, 0)


class _Field(NamedTuple):
    name: str
    type: Type
    values: int

    @property
    def size(self) -> int:
        return self.type.itemsize * self.values


def _header(file: BinaryIO, encoding: str | None) -> dict[str, list[str]]:
    header: dict[str, list[str]] = {}
    for line in file:
        words = line.decode(encoding or "latin-1", "replace").split("#")[0].split()
        if words and words[0].upper() in (*_KEYS, "VIEWPOINT"):
            header[words[0].upper()] = words[1:]
        if "DATA" in header:
            break
    header.setdefault("COUNT", ["1"] * len(header.get("FIELDS", ())))
    header.setdefault("HEIGHT", ["1"])
    if "POINTS" in header:
        header.setdefault("WIDTH", header["POINTS"])
    if missing := [key for key in _KEYS if not header.get(key)]:
        raise ValueError(f"it is truncated, or its PCD header lacks {missing[0]}")
    if len({len(header[key]) for key in _KEYS[:4]}) > 1:
        raise ValueError("its FIELDS, SIZE, TYPE and COUNT lines differ in length")
    for key in ("SIZE", "COUNT", "WIDTH", "HEIGHT", "POINTS"):
        if not all(word.isdecimal() for word in header[key]):
            raise ValueError(f"its {key} line must hold whole numbers, not {' '.join(header[key])}")
    if int(header["POINTS"][0]) != int(header["WIDTH"][0]) * int(header["HEIGHT"][0]):
        raise ValueError("its header's POINTS is not WIDTH times HEIGHT")
    return header


def _fields(header: dict[str, list[str]]) -> list[_Field]:
    fields = []
    for name, size, kind, count in zip(*(header[key] for key in _KEYS[:4])):
        if (code := kind.lower() + size) not in _TYPES and name != _PADDING:
            raise ValueError(f"field {name!r} has TYPE {kind} of SIZE {size}, which PCD lacks")
        stored = np.dtype(f"<{code}" if code in _TYPES else f"V{size}")
        fields.append(_Field(name, stored, int(count)))
    if sum(field.size for field in fields) > _MOST_BYTES:
        raise ValueError("its COUNT line gives a point more than 1 GiB")
    return [field for field in fields if field.size]


def _layout(fields: list[_Field]) -> Type:
    return np.dtype([(f"f{i}", field.type, (field.values,)) for i, field in enumerate(fields)])


def _ascii(text: str, fields: list[_Field], points: int) -> list[tuple[_Field, Array]]:
    rows = [line for line in text.splitlines() if line.strip()]
    if len(rows) != points:
        raise ValueError(f"it is truncated, or its header is wrong: {len(rows)} rows, not {points}")
    width, real = len(rows[0].split()) if rows else 0, [f for f in fields if f.name != _PADDING]
    if width != sum(field.values for field in fields):
        fields = real  # PCL writes no cells for padding
    if rows and width != (wanted := sum(field.values for field in fields)):
        raise ValueError(f"its first row has {width} values where {wanted} are expected")
    fields = [f._replace(type=np.dtype("f8")) if f.name == _PADDING else f for f in fields]
    records = typed_rows(rows, _layout(fields))
    return [(field, records[f"f{i}"]) for i, field in enumerate(fields)]


def _compressed(body: bytes, fields: list[_Field], points: int) -> list[tuple[_Field, Array]]:
    """One block for each field, in which a point's values stay together."""
    import lzf

    check_size(8, len(body), "the compressed points")
    packed, unpacked = struct.unpack_from("<II", body)
    if unpacked != points * sum(field.size for field in fields):
        fields = [field for field in fields if field.name != _PADDING]  # as PCL stores them
    if unpacked != points * sum(f.size for f in fields) or unpacked > _LZF_BEST_RATIO * packed:
        raise ValueError(f"its header promises {points} points that it does not hold")
    check_size(8 + packed, len(body), f"{points} points")
    data = lzf.decompress(body[8 : 8 + packed], unpacked) or b""
    check_size(unpacked, len(data), f"{points} points")
    starts = np.cumsum([0, *(points * field.size for field in fields)])
    return [
        (f, np.frombuffer(data, f.type, points * f.values, start).reshape(points, f.values))
        for f, start in zip(fields, starts)
    ]


def read(path: Path, options: ReadOptions) -> PointCloud:
    data, encoding = path.read_bytes(), options.encoding
    if b"\0" in data[:4] or b"\n" not in data:  # an editor saved it, so it is all text
        data, encoding = "\n".join(decode(data, encoding).splitlines()).encode(), "utf-8"
    file = io.BytesIO(data.removeprefix(b"\xef\xbb\xbf"))
    header, body = _header(file, encoding), file.read()
    fields, points, kind = _fields(header), int(header["POINTS"][0]), header["DATA"][0].lower()
    if kind == "ascii":
        columns = _ascii(decode(body, encoding), fields, points)
    elif kind == "binary_compressed" and points:
        columns = _compressed(body, fields, points)
    elif kind in ("binary", "binary_compressed"):
        check_size(points * _layout(fields).itemsize, len(body), f"{points} points")
        records = np.frombuffer(body, _layout(fields), points)
        columns = [(field, records[f"f{i}"]) for i, field in enumerate(fields)]
    else:
        raise ValueError(f"its DATA is {kind!r}, not ascii, binary or binary_compressed")
    cloud = from_columns((f.name, v[:, 0] if f.values == 1 else v) for f, v in columns)
    comments = data[: len(data) - len(body)].decode("latin-1").splitlines()
    cloud.description = with_notes(Description(), in_comments(comments))
    cloud.header = Header(int(header["WIDTH"][0]), int(header["HEIGHT"][0]))
    pose = header.get("VIEWPOINT", [])
    if len(pose) == 7:
        viewpoint = tuple(float(word.replace(",", ".")) for word in pose)
        cloud.header = cloud.header._replace(viewpoint=viewpoint)
    for packed in (cloud.fields[name] for name in ("rgb", "rgba") if name in cloud.fields):
        if "red" not in cloud and packed.ndim == 1 and packed.itemsize == 4:
            cloud.fields |= dict(zip(RGB, unpacked_colour(packed).T.copy()))
    return cloud


def _pack_colour(cloud: PointCloud, columns: dict[str, Array], limits: Range) -> None:
    """PCL knows colour only as 8 bits in one word. PDAL knows only its own three fields."""
    name = "rgba" if "rgba" in columns else "rgb"
    earlier = columns.get(name, np.zeros(len(cloud), np.float32))
    if earlier.ndim > 1:
        return
    channels = [in_16_bits(cloud[own], limits) for own in fields_in_role(cloud.fields, "colour")]
    shifted = np.column_stack(channels).astype(np.uint32) >> 8 << COLOUR_SHIFTS
    bits = colour_words(earlier) & 0xFF000000 | np.bitwise_or.reduce(shifted, axis=1)
    columns[name] = bits.view(np.float32 if earlier.dtype.kind == "f" else np.uint32)


def write(file: BinaryIO, chunks: Chunks) -> None:
    limits, cloud = chunks.range_of("colour"), chunks.whole()
    columns = dict(zip("xyz", cloud.xyz.T)) | cloud.fields
    if limits and not (isinstance(cloud.header, Header) and {"rgb", "rgba"}.isdisjoint(columns)):
        _pack_colour(cloud, columns, limits)
    types = {name: usual_type(values) for name, values in columns.items()}
    has_decimals = np.array([decimals_of(values) <= MOST_DECIMALS for values in cloud.xyz.T])
    if fits_float32(cloud.xyz, np.where(has_decimals, precision_of(cloud.xyz), 0)):
        types |= dict.fromkeys("xyz", np.dtype("f4"))
    else:
        warn(f"{chunks.path.name} needs doubles for its positions, which PCL's point types lack")
    kept = cloud.header if isinstance(cloud.header, Header) else Header(len(cloud), 1)
    if not len(cloud) or kept.width * kept.height != len(cloud):
        kept = kept._replace(width=len(cloud), height=1)
    lines: dict[str, Iterable[object]] = {
        "VERSION": ["0.7"],
        "FIELDS": [name.replace(" ", "_") for name in columns],
        "SIZE": [kind.itemsize for kind in types.values()],
        "TYPE": [kind.kind.upper() for kind in types.values()],
        "COUNT": [math.prod(values.shape[1:]) for values in columns.values()],
        "WIDTH": [kept.width],
        "HEIGHT": [kept.height],
        "VIEWPOINT": kept.viewpoint,
        "POINTS": [len(cloud)],
        "DATA": ["binary"],
    }
    comments = as_comments(notes_for(cloud.frame, cloud.description.model))
    file.writelines(f"# {line}\n".encode() for line in comments)
    file.writelines(f"{key} {' '.join(map(str, words))}\n".encode() for key, words in lines.items())
    file.write(as_records(columns, types).data)
