"""The two layouts that ``torch.save`` writes, read as plain data with tensors rebuilt on demand."""

import io
import math
import zipfile
import zlib
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from .elements import Element, decoded, element_named
from .pickles import Call, Name, read_pickle

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# Views and compression let a file's tensors be larger than it, but not without bound.
_GROWTH, _ALLOWANCE = 16, 2**26

_REBUILD = "torch._utils._rebuild_"
_PLAIN = {f"{_REBUILD}tensor", f"{_REBUILD}tensor_v2", f"{_REBUILD}tensor_v3"}
_WRAPPING = {
    f"{_REBUILD}parameter",
    f"{_REBUILD}parameter_with_state",
    f"{_REBUILD}device_tensor_from_cpu_tensor",
    "torch.nn.parameter.Parameter",
}
_SUBCLASS = "torch._tensor._rebuild_from_type"


class _Storage(NamedTuple):
    key: str
    kind: str
    size: int  # in elements
    start: int  # of a view, which very old files have

    @property
    def element(self) -> Element:
        return element_named("uint8" if self.kind == "UntypedStorage" else self.kind)


def is_tensor(value: Any) -> bool:
    """Whether a pickled value is a tensor of any kind, readable or not."""
    return isinstance(value, Call) and (
        value.name in _WRAPPING or value.name.startswith((_REBUILD, _SUBCLASS))
    )


def is_number(tensor: Call) -> bool:
    """Whether a pickled tensor is a plain one of a single element."""
    return tensor.name in _PLAIN and tensor.arguments[2:3] in (((),), ((1,),))


def _counts(values: Any) -> list[int]:
    if isinstance(values, Call) and values.name == "torch.Size" and values.arguments:
        values = values.arguments[0]
    if not isinstance(values, tuple | list) or len(values) > 32:
        raise ValueError("its shape is damaged")
    if not all(type(value) is int and 0 <= value < 2**62 for value in values):
        raise ValueError("its shape, strides or offset are not counts")
    return list(values)


class TorchFile:
    """``root`` is what was saved, as ``read_pickle`` gives it."""

    root: Any

    def __init__(self, data: bytes) -> None:
        self._allowed = self._unpackable = _GROWTH * len(data) + _ALLOWANCE
        self._storages: dict[str, _Storage] = {}
        self._bytes: dict[str, bytes | memoryview] = {}
        self._built: dict[Any, mx.array] = {}
        self._archive: zipfile.ZipFile | None = None
        self._folder, self._swapped = "", False
        if data.startswith(b"PK"):
            self._open_archive(data)
        else:
            self._open_legacy(data)

    def _entry(self, name: str) -> bytes:
        assert self._archive is not None
        try:
            entry = self._archive.getinfo(self._folder + name)
            self._unpackable -= entry.file_size
            if self._unpackable < 0 or entry.compress_type not in (0, zipfile.ZIP_DEFLATED):
                raise ValueError(f"its entry {name[:80]} is compressed beyond what is accepted")
            if not entry.CRC:  # PyTorch can be told not to work checksums out
                del entry.CRC
            with self._archive.open(entry) as stream:
                return stream.read(entry.file_size)
        except KeyError:
            raise ValueError(f"its entry {name[:80]} is missing") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OverflowError) as error:
            raise ValueError(f"its entry {name[:80]} is damaged: {error}") from None

    def _open_archive(self, data: bytes) -> None:
        try:
            self._archive = zipfile.ZipFile(io.BytesIO(data))
        except (zipfile.BadZipFile, NotImplementedError, OverflowError) as error:
            raise ValueError(f"it is truncated or damaged: {error}") from None
        names = self._archive.namelist()
        pickles = [name for name in names if name.rpartition("/")[2] == "data.pkl"]
        if not pickles:
            raise ValueError("it is a zip archive, but not one that torch.save wrote; unpack it")
        self._folder = min(pickles, key=len).removesuffix("data.pkl")
        if f"{self._folder}constants.pkl" in names:
            raise ValueError("it is a TorchScript program; save its state_dict() with torch.save")
        self._swapped = f"{self._folder}byteorder" in names and self._entry("byteorder") == b"big"
        self.root = read_pickle(io.BytesIO(self._entry("data.pkl")), self._persistent)

    def _open_legacy(self, data: bytes) -> None:
        stream = io.BytesIO(data)
        if not data.startswith(b"\x80") or read_pickle(stream) != _LEGACY_MAGIC:
            raise ValueError("it was written neither by torch.save nor as safetensors")
        read_pickle(stream), read_pickle(stream)  # the protocol's version, and the writer's system
        self.root, keys = read_pickle(stream, self._persistent), read_pickle(stream)
        at = stream.tell()
        for key in keys if isinstance(keys, list) else [None]:
            if not isinstance(key, str) or key not in self._storages:
                raise ValueError("its list of storages is damaged")
            count = int.from_bytes(data[at : at + 8], "little")
            start, at = at + 8, at + 8 + count * self._storages[key].element.dtype.itemsize
            if at > len(data):
                raise ValueError("it is truncated")
            self._bytes[key] = memoryview(data)[start:at]

    def _persistent(self, identity: Any) -> Any:
        match identity:
            case ("storage", Name(kind), str(key), _, int(size), *view):
                start = _counts([view[0][1] if view and view[0] else 0])[0]
                storage = _Storage(key, kind.rpartition(".")[2], size, start)
                self._storages.setdefault(key, storage)
                return storage
            case ("module", Name() as name, *_):
                return name
        raise ValueError("it refers to something other than a storage")

    def array(self, tensor: Any) -> mx.array:
        """The values of something for which ``is_tensor`` holds."""
        for _ in range(8):
            match tensor:
                case Call(arguments=(inner, *_)) if tensor.name in _WRAPPING:
                    tensor = inner
                case Call(arguments=(function, _, tuple(arguments), *_)) if tensor.name.startswith(
                    _SUBCLASS
                ):
                    tensor = Call(function, arguments)
        match tensor:
            case Call(arguments=(_Storage() as storage, start, shape, strides, *rest)) if (
                tensor.name in _PLAIN
            ):
                named = [value.dotted for value in rest[:3] if isinstance(value, Name)]
                element = (
                    element_named(named[0].removeprefix("torch.")) if named else storage.element
                )
                if any(isinstance(value, dict) and any(value.values()) for value in rest[2:4]):
                    raise ValueError("it is a negated or conjugated view; save a copy of it")
                (start,), shape, strides = _counts([start]), _counts(shape), _counts(strides)
                view = storage.key, element, storage.start + start, tuple(shape), tuple(strides)
                if view not in self._built:
                    self._built[view] = self._strided(*view)
                return mx.array(self._built[view])
        kind = tensor.name[:80] if isinstance(tensor, Call) else type(tensor).__name__
        raise ValueError(f"it is not a dense tensor with values, but {kind}")

    def _strided(
        self,
        key: str,
        element: Element,
        start: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> mx.array:
        if key not in self._bytes:
            if self._archive is None:
                raise ValueError("its storage is missing")
            self._bytes[key] = self._entry(f"data/{key}")
        size, count = element.dtype.itemsize, math.prod(shape)
        if len(shape) != len(strides) or math.prod(filter(None, shape)) >= 2**31:
            raise ValueError(f"its shape {shape} is damaged or too large")
        if not count:
            return decoded(np.zeros(shape, element.dtype), element)
        last = start + sum((extent - 1) * stride for extent, stride in zip(shape, strides))
        if (last + 1) * size > len(self._bytes[key]):
            raise ValueError(f"its shape {shape} and strides reach beyond its storage")
        self._allowed -= count * max(size, 4)
        if self._allowed < 0:
            raise ValueError(f"its shape {shape} is far larger than the file")
        steps = [stride * size * (extent > 1) for extent, stride in zip(shape, strides)]
        words = np.ndarray(shape, f"u{size}", self._bytes[key], start * size, steps)
        return decoded((words.byteswap() if self._swapped else words).view(element.dtype), element)
