"""The transformer's work for the benchmark. As a program, it profiles Point Transformer V3."""

import json
import sys
import time
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice import SparseTensor, models, ops
from mlx_lattice.kernels import native

from .cases import Scan, Work, evaluated, normal
from .memory import resident

ATTENTION_ROWS, ATTENTION_CHANNELS, MODEL_ROWS = 16384, 128, 30000


def attention(patch: int, size: int, backward: bool) -> tuple[Work, dict[str, Any]]:
    """Our side of a case, and the arrays from which the peer builds its own."""
    qkv = normal(3, ATTENTION_ROWS, ATTENTION_CHANNELS // size, size)
    arrays, offsets = list(map(mx.array, qkv)), np.arange(0, ATTENTION_ROWS + 1, patch)
    forward = partial(ops.segment_attention, offsets=offsets)

    def both() -> Any:
        return mx.vjp(forward, arrays, arrays[2:])

    return evaluated(both if backward else lambda: forward(*arrays)), {"qkv": qkv, "patch": patch}


def rowwise(scan: Scan) -> dict[str, Work]:
    """Each row-wise op on 64 channels."""
    x, vector = scan.tensor(64), mx.array(normal(64))
    names = (
        "gelu",
        "silu",
        "sigmoid",
        "tanh",
        "softplus",
        "elu",
        "leaky_relu",
        "softmax",
        "dropout",
    )
    functions: dict[str, Any] = {name: getattr(ops, name) for name in names}
    functions |= {
        "prelu": partial(ops.prelu, weight=vector),
        "layer_norm": partial(ops.layer_norm, weight=vector, bias=vector),
        "rms_norm": partial(ops.rms_norm, weight=vector),
        "cross_entropy": partial(
            ops.cross_entropy, targets=mx.array(np.arange(len(x.values)) % 64)
        ),
    }
    return {name: evaluated(partial(function, x.values)) for name, function in functions.items()}


def crop(scan: Scan) -> Any:
    """The voxels nearest to the scan's middle, in file order."""
    distances = np.square(scan.coords - np.median(scan.coords, axis=0)).sum(axis=1)
    coords = scan.coords[np.sort(np.argsort(distances)[:MODEL_ROWS])]
    return coords - coords.min(axis=0)


def profile(path: str) -> dict[str, Any]:
    """The default model's forward pass from raw coordinates, on the CPU's kernels."""
    mx.set_default_device(mx.Device(mx.cpu))
    coords, model, runs = np.load(path), models.PointTransformerV3().eval(), []
    for module in model.modules():  # one at a time, so that making them is not the peak
        mx.eval([value for value in module.values() if isinstance(value, mx.array)])
        mx.clear_cache()
    feats = mx.array(normal(len(coords), 6))
    for _ in range(4):
        native.start_profile()
        start = time.perf_counter()
        mx.eval(model(SparseTensor(coords, feats)).values)
        mx.synchronize()
        runs.append({"whole": time.perf_counter() - start, **native.stop_profile()})
    peak = resident("VmHWM") if sys.platform == "linux" else mx.get_peak_memory()
    return {"seconds": sorted(runs, key=lambda run: run["whole"])[1], "peak": peak}


if __name__ == "__main__":
    print(json.dumps(profile(sys.argv[1])))
