"""JSON and safetensors files. Those of runs carry a version, and their tensors a checksum."""

import hashlib
import io
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import msgspec
import numpy as np
from mlx.utils import tree_flatten

from ..kernels import to_numpy
from .files import PathLike, write_bytes

FORMAT_VERSION = 2


def encode_tensors(
    tensors: Mapping[str, mx.array], metadata: dict[str, str] | None = None
) -> bytes:
    """The contents of a safetensors file."""
    buffer: Any = io.BytesIO()
    mx.save_safetensors(buffer, dict(tensors), metadata or {})
    return bytes(buffer.getvalue())


def load_tensors(path: PathLike) -> tuple[dict[str, mx.array], dict[str, str]]:
    """The arrays and metadata of a safetensors file, whose header is checked against its size."""
    import safetensors

    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            types = {name: file.get_slice(name).get_dtype() for name in names}
        # MLX would refuse the first kind obscurely, and give the raw bytes of the others.
        wide = [name for name, kind in types.items() if re.match("F(64|[468])", kind)]
        tensors: Any = {} if wide else mx.load(os.fspath(path), format="safetensors")
        mx.eval(tensors)  # loading is lazy, and the file may be replaced
    except (safetensors.SafetensorError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from None
    if wide:
        kind = "float64" if types[wide[0]] == "F64" else types[wide[0]]
        raise ValueError(f"{wide[0]!r} in {path} is {kind}, which MLX cannot load; use float32")
    return tensors, metadata


def _check_version(version: Any, path: Path) -> int:
    if version is None:
        raise ValueError(f"{path} has no format version, so it was not written by a run")
    if str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(
            f"{path} has format version {version}, and this mlx-lattice reads up to "
            f"{FORMAT_VERSION}; upgrade it"
        )
    return int(version)


def write_json(path: Path, record: dict[str, Any], version: int = 1) -> None:
    write_bytes(path, json.dumps({"format_version": version, **record}, indent=2).encode() + b"\n")


def read_json[T](path: Path, kind: type[T]) -> tuple[T, int]:
    """The record as this type, and its version."""
    try:
        record = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
        version = _check_version(record.pop("format_version", None), path)
        return msgspec.convert(record, kind), version
    except (msgspec.ValidationError, json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def checksum(tensors: Mapping[str, mx.array]) -> str:
    """SHA-256 over each array's name and bytes, in the order of the names."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        if tensors[name].size:
            digest.update(
                np.ascontiguousarray(to_numpy(tensors[name].flatten().view(mx.uint8))).data
            )
    return digest.hexdigest()


def write_tensors(path: Path, tree: Any, **metadata: Any) -> None:
    tensors = dict(tree_flatten(tree))
    metadata |= {"format_version": FORMAT_VERSION, "sha256": checksum(tensors)}
    write_bytes(path, encode_tensors(tensors, {key: str(v) for key, v in metadata.items()}))


def read_tensors(path: Path) -> tuple[dict[str, mx.array], dict[str, str]]:
    tensors, metadata = load_tensors(path)
    required = _check_version(metadata.get("format_version"), path) > 1
    if (required or "sha256" in metadata) and metadata.get("sha256") != checksum(tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    return tensors, metadata


def file_checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
