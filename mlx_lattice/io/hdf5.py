"""HDF5, through h5py (extra ``hdf5``). Its data sets count as the arrays of an NPZ file."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..clouds.cloud import PointCloud
from ..clouds.description import MARK, notes_for
from ..core.extras import from_extra
from .arrays import DEFLATE_BEST_RATIO, from_arrays, to_arrays
from .chunks import Chunks
from .options import ReadOptions
from .records import as_text

_library = partial(from_extra, "h5py", "hdf5", "an HDF5 file")


def read(path: Path, options: ReadOptions) -> PointCloud:
    h5py, arrays, unread = _library(), {}, []
    with h5py.File(path, "r") as file:
        for name in file:
            is_own = isinstance(file.get(name, getlink=True), h5py.HardLink)  # and no other file's
            node = file[name] if is_own else None
            if not isinstance(node, h5py.Dataset) or node.external or node.is_virtual:
                unread.append(f"entry {name!r}")
                continue
            if node.nbytes > DEFLATE_BEST_RATIO * path.stat().st_size:
                raise ValueError(f"its entry {name} promises more than the file can hold")
            is_text = h5py.check_string_dtype(node.dtype) and node.ndim
            arrays[name] = as_text(node.asstr("utf-8")[...]) if is_text else node[...]
            unread += [f"attributes of {name!r}"] if node.attrs else []
        unread += [f"attribute {name!r}" for name in file.attrs if name != MARK]
        notes = file.attrs.get(MARK, "")
    is_one = np.ndim(arrays.get("xyz", 0)) == 2  # "pos" may be that of each cloud in a batch
    if not is_one and any(values.ndim == 3 and values.shape[2] >= 3 for values in arrays.values()):
        raise ValueError("it may hold a batch of clouds; save each one's points with shape (N, 3)")
    cloud = from_arrays(arrays, notes, path, options)
    cloud.description = replace(cloud.description, unread=(*cloud.description.unread, *unread))
    return cloud


def write(file: BinaryIO, chunks: Chunks) -> None:
    h5py, cloud = _library(), chunks.whole()
    with h5py.File(file.name, "w", track_order=True, locking=False) as target:
        for name, values in to_arrays(cloud).items():
            if values.dtype.kind in "SUT":
                values = np.array(np.asarray(values, "T").tolist(), h5py.string_dtype())
            target.create_dataset(name, data=values)
        if notes := notes_for(cloud.frame, cloud.description.model):
            target.attrs[MARK] = np.bytes_(notes.encode())  # HDF5 can hang on a damaged heap
