"""Times a convolution and a U-Net on each back end of this machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import mlx.core as mx

from .. import ops
from ..core.tensor import SparseTensor
from ..kernels import Array, use_backend
from ..models import MinkUNet
from .timing import Stopwatch, Work
from .workloads import gradients, random_tensor


class Timing(NamedTuple):
    """One cell of the table. ``flops`` is 0 where a rate would mean little."""

    work: str
    seconds: float
    flops: int


def available_backends() -> dict[str, mx.Device]:
    """Each back end that can run here, with the device that it is timed on."""
    cpu, gpu = mx.Device(mx.cpu), mx.Device(mx.gpu)
    metal = {"metal": gpu} if mx.metal.is_available() else {}
    return metal | {"native": cpu, "portable": gpu if mx.is_available(gpu) else cpu}


@contextmanager
def _on(backend: str, device: mx.Device) -> Iterator[None]:
    with use_backend(backend), mx.stream(device):
        yield


def _convolution(coords: Array, channels: int, dtype: mx.Dtype) -> tuple[Work, Work, int]:
    x = random_tensor(coords, channels, dtype)
    weight = mx.full((channels, 3, 3, 3, channels), 0.01, dtype)

    def forward(feats: mx.array, weight: mx.array) -> mx.array:
        return ops.subm_conv3d(x.replace(feats=feats), weight).feats

    flops = 2 * ops.submanifold_kernel_relation(x).edge_capacity * channels**2
    arrays = [x.feats, weight]
    return lambda: forward(*arrays), lambda: mx.vjp(forward, arrays, [x.feats]), flops


def _works(coords: Array) -> Iterator[tuple[str, Work, int]]:
    matrix = random_tensor(coords, 256).feats
    square = mx.full((256, 256), 0.01)
    yield "mx.matmul, 256 channels", lambda: matrix @ square, 2 * matrix.size * 256
    for channels in (32, 128):
        forward, both, flops = _convolution(coords, channels, mx.float32)
        yield f"3x3x3, {channels} channels", forward, flops
        yield f"3x3x3, {channels} channels, with gradients", both, 3 * flops
    forward, _, flops = _convolution(coords, 128, mx.float16)
    yield "3x3x3, 128 channels, float16", forward, flops
    model, feats = MinkUNet(4, 20), random_tensor(coords, 4).feats
    yield "U-Net forward", lambda: model.train(False)(SparseTensor(coords, feats)).feats, 0
    yield "U-Net with gradients", lambda: gradients(model.train(), SparseTensor(coords, feats)), 0


def bench(coords: Array, backend: str, device: mx.Device, stopwatch: Stopwatch) -> Iterator[Timing]:
    """One column of the table. The U-Net starts from raw coordinates, so it includes geometry."""
    with _on(backend, device):
        for name, work, flops in _works(coords):
            yield Timing(name, stopwatch.race({name: work})[name], flops)
