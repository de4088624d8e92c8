"""PCL's PCD, through pypcd4. The header is tidied and checked here first."""

import io
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from .cloud import PointCloud, as_records, check_size, from_columns
from .text import decode
from .text_cells import typed_rows

_KEYS = ("FIELDS", "SIZE", "TYPE", "COUNT", "WIDTH", "HEIGHT", "POINTS", "DATA")
_COLOURS = {"red": 16, "green": 8, "blue": 0}
_LZF_BEST_RATIO = 90
_MOST_VALUES = 2**14  # per point


class Header(NamedTuple):
    """The grid of an organised cloud, and the sensor's position and quaternion."""

    width: int
    height: int
    viewpoint: tuple[float, ...] = (0, 0, 0, 1, 0, 0, 0)


def _header(file: BinaryIO) -> dict[str, list[str]]:
    header: dict[str, list[str]] = {}
    for line in file:
        words = line.decode("latin-1").split("#")[0].split()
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
    if sum(map(int, header["COUNT"])) > _MOST_VALUES or min(map(int, header["COUNT"])) < 1:
        raise ValueError(f"its COUNT line must give from 1 to {_MOST_VALUES} values per point")
    if int(header["POINTS"][0]) != int(header["WIDTH"][0]) * int(header["HEIGHT"][0]):
        raise ValueError("its header's POINTS is not WIDTH times HEIGHT")
    header["TYPE"] = [t.upper() for t in header["TYPE"]]
    header["DATA"] = [header["DATA"][0].lower()]
    return header


def read(path: Path) -> PointCloud:
    import pypcd4

    data = path.read_bytes()
    if data[:2] in (b"\xff\xfe", b"\xfe\xff") or b"\n" not in data:
        data = "\n".join(decode(data).splitlines()).encode()
    file = io.BytesIO(data.removeprefix(b"\xef\xbb\xbf"))
    header, body = _header(file), file.read()
    names, points = header["FIELDS"], int(header["POINTS"][0])
    header["FIELDS"] = [f"f{i}" for i in range(len(names))]  # padding fields all share one name
    lines = [" ".join([key, *header[key]]) for key in _KEYS]
    layout = pypcd4.MetaData.parse_header(lines).build_dtype()
    if header["DATA"] == ["ascii"]:
        rows = [line for line in decode(body).splitlines() if line.strip()]
        if len(rows) != points:
            raise ValueError(
                f"it is truncated, or its header is wrong: {len(rows)} rows, not {points}"
            )
        records = typed_rows(rows, layout)
    else:
        needed = points * layout.itemsize
        if header["DATA"] == ["binary_compressed"] and points:
            check_size(8, len(body), "the compressed points")
            packed, unpacked = struct.unpack_from("<II", body)
            if unpacked != needed or unpacked > _LZF_BEST_RATIO * packed:
                raise ValueError(f"its header promises {points} points that it does not hold")
            needed = 8 + packed
        check_size(needed, len(body), f"{points} points")
        tidy = io.BytesIO("\n".join([*lines, ""]).encode() + body)
        records = pypcd4.PointCloud.from_fileobj(tidy).pc_data
    parts = (records[name] for name in layout.names)
    columns = [
        (name, [next(parts) for _ in range(int(n))]) for name, n in zip(names, header["COUNT"])
    ]
    cloud = from_columns(
        (name, v[0] if len(v) == 1 else np.stack(v, 1)) for name, v in columns if name != "_"
    )
    cloud.header = Header(int(header["WIDTH"][0]), int(header["HEIGHT"][0]))
    if len(pose := header.get("VIEWPOINT", [])) == 7:
        viewpoint = tuple(float(word.replace(",", ".")) for word in pose)
        cloud.header = cloud.header._replace(viewpoint=viewpoint)
    for name in ("rgb", "rgba"):
        if (
            name in cloud
            and "red" not in cloud
            and cloud[name].ndim == 1
            and cloud[name].itemsize == 4
        ):
            bits = cloud[name].view(np.uint32)
            cloud.fields |= {c: (bits >> shift).astype(np.uint8) for c, shift in _COLOURS.items()}
    return cloud


def write(file: BinaryIO, cloud: PointCloud) -> None:
    import pypcd4

    columns = cloud.columns()
    if all(name in columns and columns[name].dtype == np.uint8 for name in _COLOURS):
        name = "rgba" if "rgba" in columns else "rgb"
        earlier = columns.get(name, np.zeros(len(cloud), np.float32))
        if earlier.itemsize == 4:
            bits = np.ascontiguousarray(earlier).view(np.uint32) & 0xFF000000
            for colour, shift in _COLOURS.items():
                bits |= columns.pop(colour).astype(np.uint32) << shift
            columns[name] = bits.view(earlier.dtype)
    if np.array_equal(cloud.xyz.astype(np.float32), cloud.xyz, equal_nan=True):  # as PCL expects
        columns |= {axis: columns[axis].astype(np.float32) for axis in "xyz"}
    records = as_records(columns, ("f4", "f8", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"))
    kinds = [records.dtype[name] for name in columns]
    kept = cloud.header if isinstance(cloud.header, Header) else Header(len(cloud), 1)
    if not len(cloud) or kept.width * kept.height != len(cloud):
        kept = kept._replace(width=len(cloud), height=1)
    header = pypcd4.MetaData(
        fields=tuple(columns),
        size=tuple(kind.itemsize for kind in kinds),
        type=tuple(kind.kind.upper() for kind in kinds),
        count=(1,) * len(kinds),
        points=len(cloud),
        **kept._asdict(),
    )
    file.write(header.compose_header(pypcd4.Encoding.BINARY).encode())
    file.write(records.data)
