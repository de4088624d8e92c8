"""Weights from spconv, MinkowskiEngine and TorchSparse, without a dependency on any of them."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from .core.types import AxesLike, as_array, choice
from .core.window import KernelSpec
from .io.storage import PathLike, load_tensors
from .nn.conv import Convolution, QuantizedConvolution
from .nn.feature import QuantizedLinear

__all__ = ["LoadReport", "convert_kernel", "convert_state_dict", "load_state_dict"]

LIBRARIES = ("spconv", "minkowski", "torchsparse")

type StateDict = Mapping[str, Any] | PathLike
type Rename = Mapping[str, str] | Callable[[str], str] | None


@dataclass(frozen=True)
class LoadReport:
    """The model's parameters that the state dict lacks, and its keys that the model lacks."""

    missing: tuple[str, ...]
    unexpected: tuple[str, ...]


def _array(value: Any, name: str) -> mx.array:
    if hasattr(value, "detach"):  # a torch tensor
        value = value.detach().cpu().float().numpy()
    return as_array(value, name)


def _library(source: str) -> str:
    return choice(str(source).lower().removesuffix("engine"), LIBRARIES, "source")


def convert_kernel(
    kernel: Any, source: str, *, kernel_size: AxesLike, stride: AxesLike = 1, dimension: int = 3
) -> mx.array:
    """One convolution's weight from a library's layout to ``(O, k1, ..., kD, I)``.

    ``source`` is ``'spconv'`` (2.x), ``'minkowski'`` or ``'torchsparse'``.
    """
    library = _library(source)
    stored = _array(kernel, "kernel")
    spec = KernelSpec(kernel_size, stride, dimension=dimension)
    axes = list(range(dimension))
    if library == "spconv":
        if stored.shape[1:-1] != spec.size:
            raise ValueError(
                f"expected spconv's (O, {', '.join(map(str, spec.size))}, I), got {stored.shape}"
            )
        if spec.is_pointwise:  # shaped like the others, but used as an (I, O) matrix
            return stored.reshape(stored.shape[-1], stored.shape[0]).T.reshape(stored.shape)
        return stored
    if stored.ndim not in (2, 3) or math.prod(stored.shape[:-2]) != spec.volume:
        raise ValueError(f"expected {library}'s ({spec.volume}, I, O), got {stored.shape}")
    if library == "torchsparse" and spec.volume % 2 == 0:
        return stored.reshape(*spec.size, *stored.shape[-2:]).transpose(-1, *axes, -2)
    return stored.reshape(*spec.size[::-1], *stored.shape[-2:]).transpose(-1, *axes[::-1], -2)


def _renamed(key: str, rename: Rename) -> str:
    if callable(rename):
        return rename(key)
    matches = [old for old in rename or () if key == old or key.startswith(f"{old}.")]
    return (rename or {})[max(matches, key=len)] + key[max(map(len, matches)) :] if matches else key


def _our_key(key: str, modules: Mapping[str, nn.Module]) -> str:
    """Follows the model's own tree: a ``Sequential`` adds ``layers``, and wrappers are gone."""
    *steps, leaf = key.split(".")
    path: list[str] = []
    for i, step in enumerate(steps):
        own, listed = (
            any(f"{name}.".startswith(".".join([*path, *more, ""])) for name in modules)
            for more in ([step], ["layers", step])
        )
        if not own and listed:
            path.append("layers")
        wrapper = (step == "module" and i == 0) or (
            step in ("bn", "linear") and i == len(steps) - 1
        )
        if own or not wrapper:
            path.append(step)
    return ".".join([*path, "weight" if leaf == "kernel" else leaf])


def convert_state_dict(
    model: nn.Module, state: StateDict, source: str, *, rename: Rename = None
) -> dict[str, mx.array]:
    """A state dict, or a safetensors file of one, in the names and layouts of ``model``.

    The model supplies kernel shapes, which two of the libraries do not store. ``rename`` maps their
    module paths to the model's, or is a function of the key.
    """
    library, modules = _library(source), dict(model.named_modules())
    converted: dict[str, mx.array] = {}
    arrays = load_tensors(state)[0] if isinstance(state, str | os.PathLike) else state
    for key, value in arrays.items():
        if key.endswith("num_batches_tracked"):
            continue
        ours, array = _our_key(_renamed(key, rename), modules), _array(value, key)
        path, _, leaf = ours.rpartition(".")
        layer = modules.get(path)
        if isinstance(layer, QuantizedConvolution | QuantizedLinear):
            raise ValueError(f"{path} is quantized; load the weights first and quantize afterwards")
        if isinstance(layer, Convolution) and leaf == "weight":
            if library == "minkowski" and array.ndim == 2 and layer.groups > 1:
                array = array[:, None]  # a channelwise kernel is (K, C)
            try:
                array = convert_kernel(
                    array,
                    library,
                    kernel_size=layer.spec.size,
                    stride=layer.spec.stride,
                    dimension=layer.spec.dimension,
                )
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None
        elif (
            layer is not None
            and getattr(layer.get(leaf), "ndim", 0) == 1
            and array.shape[:-1] == (1,)
        ):
            array = array[0]
        if ours in converted:
            raise ValueError(f"two keys of the state dict both become {ours}")
        converted[ours] = mx.contiguous(array)
    return converted


def load_state_dict(
    model: nn.Module, state: StateDict, source: str, *, rename: Rename = None, strict: bool = True
) -> LoadReport:
    """Load ``convert_state_dict`` into ``model``. On an error the model is left as it was.

    A wrong shape is always an error; with ``strict``, so is a missing or unexpected key.
    """
    converted = convert_state_dict(model, state, source, rename=rename)
    own = dict(tree_flatten(model.parameters()))
    report = LoadReport(
        tuple(k for k in own if k not in converted), tuple(k for k in converted if k not in own)
    )
    if strict and (report.missing or report.unexpected):
        raise ValueError(
            f"the state dict does not fit; missing: {', '.join(report.missing) or 'nothing'}; "
            f"unexpected: {', '.join(report.unexpected) or 'nothing'}"
        )
    shared = [key for key in own if key in converted]
    for key in shared:
        if converted[key].shape != own[key].shape:
            raise ValueError(f"{key} must have shape {own[key].shape}, got {converted[key].shape}")
    model.load_weights(
        [(key, converted[key].astype(own[key].dtype)) for key in shared], strict=False
    )
    return report
