"""Saving so that a crash or a full disk leaves the earlier file whole, and safetensors on top."""

import glob
import io
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import mlx.core as mx

type PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A new file that takes the place of ``path`` once it is complete and on the disk."""
    path = Path(os.path.realpath(path))  # through a link, not over it
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        os.replace(partial, path)
    except OSError as error:  # name the file that was asked for
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: PathLike, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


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


def remove_partial_files(folder: Path, name: str | None = None) -> None:
    """What a killed ``replacing`` left of one file, or of any."""
    pattern = f".{glob.escape(name) if name else '*'}.{'[0-9a-f]' * 8}.partial"
    for path in folder.glob(pattern):
        path.unlink(missing_ok=True)
