"""Peak memory of one convolution from raw coordinates, measured in a process of its own."""

import gc
import json
import re
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_lattice import SparseTensor, ops

from .cases import normal

_CHANNELS = 64


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(path: str) -> dict[str, int]:
    """Bytes at the peak, and in the inputs, output and tables.

    Resident memory where Linux tells.
    """
    coords, weight = np.load(path), mx.array(normal(_CHANNELS, 3, 3, 3, _CHANNELS))
    feats = mx.ones((len(coords), _CHANNELS))
    mx.eval(feats, ops.subm_conv3d(SparseTensor(coords[:999], feats[:999]), weight).feats)
    gc.collect()
    mx.clear_cache()
    mx.reset_peak_memory()
    if linux := sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS") if linux else mx.get_active_memory()
    mx.eval(ops.subm_conv3d(SparseTensor(coords, feats), weight).feats)
    grown = (resident("VmHWM") if linux else mx.get_peak_memory()) - before
    inputs = feats.nbytes + weight.nbytes + coords.nbytes
    return {"peak": inputs + grown, "needed": inputs + feats.nbytes + 27 * 4 * len(coords)}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
