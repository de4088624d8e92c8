"""Loads another library's state dict into a model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from ..io.storage import PathLike
from ..kernels import warn
from ..nn.conv import Convolution, QuantizedConvolution
from ..nn.feature import QuantizedLinear
from .checkpoints import read_checkpoint
from .layouts import (
    SPCONV,
    array_of,
    convert_kernel,
    from_dense,
    from_spconv,
    source_named,
    spconv_shapes,
)
from .names import Names, Rename
from .windows import window_advice

type StateDict = Mapping[str, Any] | PathLike

_DENSE = nn.Conv1d, nn.Conv2d, nn.Conv3d
_DENSE_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


@dataclass(frozen=True)
class LoadReport:
    """The model's parameters that the state dict lacks, and its keys that the model lacks.

    Args:
        missing: The names of the parameters that got no value.
        unexpected: The keys that were not used.
    """

    missing: tuple[str, ...]
    unexpected: tuple[str, ...]


def _spconv_layouts(layer: Convolution, stored: mx.array) -> list[str]:
    shapes = spconv_shapes(layer.spec.size, layer.in_channels // layer.groups, layer.out_channels)
    return [layout for layout, shape in shapes.items() if shape == stored.shape]


def _spconv_layout(layer: Convolution, stored: mx.array, source: str, seen: set[str]) -> str | None:
    """Where the shape leaves a choice, the source settles it, or else the other layers do."""
    options = _spconv_layouts(layer, stored)
    if len(options) < 2 or layer.spec.is_pointwise:
        return options[0] if options else None
    if source in SPCONV[1:] and source in options:
        return source
    if "spconv" in options and not seen - {"spconv"}:
        return "spconv"
    if len(settled := [layout for layout in options if layout in seen]) == 1:
        return settled[0]
    raise ValueError(
        f"the shape {stored.shape} fits several of spconv's layouts; name the source as "
        "'spconv1', or as 'spconv2.1' for versions 2.0 and 2.1"
    )


def _convolution_weight(
    layer: Convolution, key: str, stored: mx.array, source: str, seen: set[str]
) -> mx.array:
    spec = layer.spec
    if spec.volume == 1 and not key.endswith("kernel") and stored.ndim == 2:  # from a Linear
        return stored.reshape(len(stored), *spec.size, -1)
    if source in (*SPCONV, "pointcept") and (layout := _spconv_layout(layer, stored, source, seen)):
        return from_spconv(stored, layout, spec)
    if source == "minkowski" and stored.ndim == 2 and layer.groups == layer.in_channels:
        stored = stored[:, None]  # a channelwise kernel is (K, C)
    return convert_kernel(
        stored,
        source,
        kernel_size=spec.size,
        stride=spec.stride,
        dimension=spec.dimension,
        transposed=layer.form.upsamples,
        groups=layer.groups,
    )


def _other_parameter(layer: nn.Module | None, key: str, leaf: str, stored: mx.array) -> mx.array:
    own = None if layer is None else layer.get(leaf)
    if not isinstance(own, mx.array):
        return stored
    if own.ndim == 1 and stored.shape[:-1] == (1,):
        return stored[0]
    if (
        leaf == "weight"
        and isinstance(layer, _DENSE + _DENSE_TRANSPOSED)
        and stored.ndim == own.ndim
    ):
        moved = from_dense(stored, isinstance(layer, _DENSE_TRANSPOSED))
        return stored if stored.shape == own.shape != moved.shape else moved  # converted already
    if leaf == "weight" and isinstance(layer, nn.Linear):  # from a convolution of one tap
        if key.endswith("kernel") and stored.ndim == 2:
            return stored.T
        if stored.ndim > 2 and set(stored.shape[2:]) == {1}:
            return stored.flatten(1)
    return stored


def convert_state_dict(
    model: nn.Module,
    state: StateDict,
    source: str,
    *,
    rename: Rename = None,
    condition: str | int | None = None,
) -> dict[str, mx.array]:
    """A state dict in the names and layouts of ``model``, which is not changed.

    It takes the arguments of ``load_state_dict``, and serves for gradients too.

    Args:
        model: The model whose names and shapes to match.
        state: A mapping of arrays or torch tensors, or a checkpoint file.
        source: The library that it came from, such as ``'spconv'`` or ``'pointcept'``.
        rename: Maps the source's module paths to the model's, or is a function of the key.
        condition: For Pointcept's norms of several data sets, the one to take.
    """
    source, arrays = source_named(source), state
    if isinstance(arrays, str | os.PathLike):
        arrays = read_checkpoint(arrays)
    names = Names(model, source, rename)
    entries: dict[str, tuple[str, mx.array, Any]] = {}
    for key, meant in names.for_condition(arrays, condition).items():
        ours = names.ours(meant)
        path, _, leaf = ours.rpartition(".")
        layer = names.modules.get(path)
        unused = source == "pointcept" and leaf == "mask_token" and leaf not in (layer or ())
        if unused or leaf == "num_batches_tracked":
            continue
        if isinstance(layer, QuantizedConvolution | QuantizedLinear):
            raise ValueError(f"{path} is quantized; load the weights first and quantize afterwards")
        if ours in entries:
            raise ValueError(f"two keys of the state dict both become {ours}")
        entries[ours] = key, array_of(arrays[key], key), layer

    fitting = (
        _spconv_layouts(layer, stored)
        for _, stored, layer in entries.values()
        if isinstance(layer, Convolution)
    )
    seen, converted = {options[0] for options in fitting if len(options) == 1}, {}
    for ours, (key, stored, layer) in entries.items():
        leaf = ours.rpartition(".")[2]
        try:
            if isinstance(layer, Convolution) and leaf == "weight":
                array = _convolution_weight(layer, key, stored, source, seen)
            else:
                array = _other_parameter(layer, key, leaf, stored)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
        converted[ours] = mx.contiguous(array)
    return converted


def _warn_of_windows(model: nn.Module, loaded: list[str], source: str) -> None:
    layers: dict[str, list[str]] = {}
    for path, layer in reversed(model.named_modules()):
        if isinstance(layer, Convolution) and f"{path}.weight".removeprefix(".") in loaded:
            advice = window_advice(layer.form, source)
            layers.setdefault(advice or "", []).append(path or "the layer")
    for advice, paths in layers.items():
        if advice:
            message = f"{', '.join(paths)} would not compute what {source} does with these weights"
            warn(f"{message}: {advice}")


def load_state_dict(
    model: nn.Module,
    state: StateDict,
    source: str,
    *,
    rename: Rename = None,
    strict: bool = True,
    condition: str | int | None = None,
) -> LoadReport:
    """Load another library's weights into ``model``. On an error the model is left as it was.

    A ``module.`` prefix and the libraries' own wrappers are dropped from the names. A wrong shape
    is always a ValueError. A convolution whose window cannot be the source's gets a warning.

    Args:
        model: A model with the same attribute names, or others that ``rename`` gives.
        state: A mapping of arrays or torch tensors, or a file for ``read_checkpoint``.
        source: ``'pointcept'``, ``'minkowski'``, ``'torchsparse'`` (1.4 and 2.0),
            ``'torchsparse2.1'``, ``'torch'`` for dense layers, or ``'spconv'``. The shapes tell
            spconv's version unless every layer is square; then name ``'spconv1'`` or
            ``'spconv2.1'`` for a version before 2.2.
        rename: Maps the source's module paths to the model's, or is a function of the key.
        strict: Whether a missing or unexpected key is a ValueError.
        condition: For Pointcept weights that have norms for several data sets, the one to take: its
            number, or its name in the model's ``pdnorm_conditions``.
    """
    converted = convert_state_dict(model, state, source, rename=rename, condition=condition)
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
    _warn_of_windows(model, shared, source_named(source))
    model.load_weights(
        [(key, converted[key].astype(own[key].dtype)) for key in shared], strict=False
    )
    return report
