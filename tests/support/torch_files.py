"""Writes files as ``torch.save`` does, from the pickle instructions up."""

import io
import pickle
import zipfile
from typing import NamedTuple

import numpy as np


class Global(NamedTuple):
    name: str


class Made(NamedTuple):
    """The result of calling a global, with the state that it is then given."""

    name: str
    arguments: tuple = ()
    state: object = None


class Stored(NamedTuple):
    values: np.ndarray
    kind: str = "FloatStorage"


def tensor(values, shape=None, strides=None, start=0, kind="FloatStorage"):
    values = np.array(values, "f4") if isinstance(values, list) else values
    shape = values.shape if shape is None else shape
    strides = (
        tuple(step // values.itemsize for step in values.strides) if strides is None else strides
    )
    arguments = Stored(values, kind), start, shape, strides, False, Made("collections.OrderedDict")
    return Made("torch._utils._rebuild_tensor_v2", arguments)


def _pickled(value, storages):
    def each(items):
        return b"(" + b"".join(_pickled(item, storages) for item in items)

    match value:
        case Global(name):
            return b"c" + "\n".join([*name.rsplit(".", 1), ""]).encode()
        case Made(name, arguments, state):
            built = b"" if state is None else _pickled(state, storages) + b"b"
            return _pickled(Global(name), storages) + each(arguments) + b"tR" + built
        case Stored(values, kind):
            storages[key := str(len(storages))] = values
            return each(["storage", Global(f"torch.{kind}"), key, "cuda:0", values.size]) + b"tQ"
        case dict():
            return b"}" + each(item for pair in value.items() for item in pair) + b"u"
        case tuple() | list():
            return each(value) + (b"t" if isinstance(value, tuple) else b"l")
    return pickle.dumps(value, 2)[2:-1]


def saved(value, legacy=False, byteorder="little"):
    storages = {}
    data = b"\x80\x02" + _pickled(value, storages) + b"."
    if legacy:
        head = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
        tail = b"".join(np.int64(a.size).tobytes() + a.tobytes() for a in storages.values())
        return head + data + pickle.dumps(list(storages), 2) + tail
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", data)
        archive.writestr("archive/byteorder", byteorder)
        for key, values in storages.items():
            archive.writestr(f"archive/data/{key}", values.tobytes())
    return buffer.getvalue()
