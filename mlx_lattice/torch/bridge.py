"""Moves arrays between PyTorch and MLX, whose queues know nothing of each other."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
import torch
from numpy.typing import NDArray

from .. import backend_info, use_backend

type Array = NDArray[Any]

KERNEL_TYPES = torch.float32, torch.float16, torch.bfloat16
_DLPACK_CPU = 1, 0

# torch.compile would rewrite NumPy calls, and cannot follow ours.
untraced = torch.compiler.disable


def host(tensor: torch.Tensor) -> Array:
    """A tensor's values as NumPy. They may share its memory."""
    own = tensor.detach().cpu()
    values: Array = (own.float() if own.dtype == torch.bfloat16 else own).numpy()
    return values


def device_type(tensor: torch.Tensor) -> str:
    return str(tensor.device.type)


def _imported(tensor: torch.Tensor) -> mx.array:
    if not tensor.numel():
        return mx.zeros(tuple(tensor.shape), getattr(mx, str(tensor.dtype).removeprefix("torch.")))
    array: mx.array = mx.from_dlpack(tensor)
    return array


def _exported(array: mx.array, device: torch.device) -> torch.Tensor:
    if not array.size:
        dtype = getattr(torch, str(array.dtype).removeprefix("mlx.core."))
        return torch.empty(array.shape, dtype=dtype, device=device)
    if device.type == "cpu":
        return torch.from_dlpack(array.__dlpack__(dl_device=_DLPACK_CPU))
    return torch.from_dlpack(array)


@contextmanager
def _running_for(kind: str, backend: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        if kind == "cpu" and mx.default_device() != mx.cpu:
            stack.enter_context(mx.stream(mx.Device(mx.cpu)))  # no wait for a GPU at each layer
        if backend and backend != backend_info()["backend"]:
            stack.enter_context(use_backend(backend))
        yield


def run(
    function: Callable[..., Sequence[mx.array | None]],
    tensors: Sequence[torch.Tensor | None],
    backend: str | None = None,
) -> tuple[list[torch.Tensor | None], str]:
    """The results of an MLX function of these tensors, and the back end that it ran on."""
    given = [tensor for tensor in tensors if tensor is not None]
    devices = {tensor.device for tensor in given}
    if len(devices) > 1:
        raise RuntimeError(f"expected all tensors on one device, got {sorted(map(str, devices))}")
    if (kind := device_type(given[0])) not in ("cpu", "mps"):
        raise RuntimeError(f"the kernels take tensors on 'cpu' or 'mps', got {kind!r}")
    if any(tensor.dtype == torch.float64 for tensor in given):
        raise TypeError("the kernels take float32, float16 or bfloat16, got float64")
    # PyTorch copies a strided tensor far sooner than MLX does, and on its own queue.
    ready = [None if tensor is None else tensor.detach().contiguous() for tensor in tensors]
    if kind == "mps":
        torch.mps.synchronize()
    with _running_for(kind, backend):
        # While these are held, MLX cannot write a result into the tensors' memory.
        arrays = [None if tensor is None else _imported(tensor) for tensor in ready]
        results = [None if r is None else mx.contiguous(r) for r in function(*arrays)]
        mx.eval(results)  # before PyTorch can write the tensors again
        ran_on = backend_info()["backend"]
    return [None if r is None else _exported(r, given[0].device) for r in results], ran_on
