"""Loads another library's state dict into a model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from ..nn.conv import Convolution, QuantizedConvolution
from ..nn.feature import QuantizedLinear
from ..storage.files import PathLike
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
from .windows import window_difference

type StateDict = Mapping[str, Any] | PathLike

_DENSE = nn.Conv1d, nn.Conv2d, nn.Conv3d
_DENSE_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
# The layouts that a source may mean, its own first. Version 2.1 stores either, by its algorithm.
_LAYOUTS_OF = {
    "spconv": SPCONV,
    "pointcept": ("spconv", "spconv2.1"),
    "spconv2.1": ("spconv2.1", "spconv"),
    "spconv1": ("spconv1",),
}


@dataclass(frozen=True)
class LoadReport:
    """The model's parameters that the state dict lacks, and its keys that the model lacks.

    Args:
        missing: The names of the parameters that got no value.
        unexpected: The keys that were not used.
    """

    missing: tuple[str, ...]
    unexpected: tuple[str, ...]


class _Entry(NamedTuple):
    key: str
    stored: mx.array
    layer: Any


def _spconv_layouts(layer: Convolution, stored: mx.array) -> list[str]:
    shapes = spconv_shapes(layer.spec.size, layer.in_channels // layer.groups, layer.out_channels)
    return [layout for layout, shape in shapes.items() if shape == stored.shape]


def _spconv_layout(weights: list[_Entry], source: str) -> str:
    """The one layout of all sparse convolutions: the source's own, or else the one that fits."""
    own, possible = _LAYOUTS_OF[source][0], _LAYOUTS_OF[source]
    for key, stored, layer in weights:
        if isinstance(layer, Convolution) and (fitting := _spconv_layouts(layer, stored)):
            if not set(fitting) & set(possible):
                raise ValueError(
                    f"{key}: the shape {stored.shape} is the layout of {fitting[0]!r}, but the "
                    f"source or the other layers say {possible[0]!r}"
                )
            possible = tuple(layout for layout in possible if layout in fitting)
    if len(possible) > 1 and own not in possible:
        raise ValueError(
            "every shape fits several of spconv's layouts; name the source as 'spconv1', or as "
            "'spconv2.1' for versions 2.0 and 2.1"
        )
    return possible[0]


def _dense_are_converted(weights: list[_Entry]) -> bool:
    """Whether the weights of MLX's dense convolutions are all channels-last already."""
    pytorchs, ours = [], []
    for key, stored, layer in weights:
        if isinstance(layer, _DENSE + _DENSE_TRANSPOSED) and stored.ndim == layer.weight.ndim:
            moved = from_dense(stored, isinstance(layer, _DENSE_TRANSPOSED))
            if moved.shape == layer.weight.shape != stored.shape:
                pytorchs.append(key)
            if stored.shape == layer.weight.shape != moved.shape:
                ours.append(key)
    if pytorchs and ours:
        raise ValueError(f"{pytorchs[0]} has PyTorch's layout, but {ours[0]} is channels-last")
    return bool(ours)


def _convolution_weight(entry: _Entry, source: str, layout: str | None) -> mx.array:
    key, stored, layer = entry
    spec = layer.spec
    if spec.volume == 1 and not key.endswith("kernel") and stored.ndim == 2:  # from a Linear
        return stored.reshape(len(stored), *spec.size, -1)
    if layout in _spconv_layouts(layer, stored):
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


def _other_parameter(entry: _Entry, leaf: str, dense_are_converted: bool) -> mx.array:
    key, stored, layer = entry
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
        is_transposed = isinstance(layer, _DENSE_TRANSPOSED)
        return stored if dense_are_converted else from_dense(stored, is_transposed)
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
    entries: dict[str, _Entry] = {}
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
        entries[ours] = _Entry(key, array_of(arrays[key], key), layer)

    weights = [entry for ours, entry in entries.items() if ours.rpartition(".")[2] == "weight"]
    layout = _spconv_layout(weights, source) if source in _LAYOUTS_OF else None
    dense_are_converted, converted = _dense_are_converted(weights), {}
    for ours, entry in entries.items():
        leaf = ours.rpartition(".")[2]
        try:
            if isinstance(entry.layer, Convolution) and leaf == "weight":
                array = _convolution_weight(entry, source, layout)
            else:
                array = _other_parameter(entry, leaf, dense_are_converted)
        except ValueError as error:
            raise ValueError(f"{entry.key}: {error}") from None
        converted[ours] = mx.contiguous(array)
    return converted


def _check_windows(model: nn.Module, loaded: list[str], source: str) -> None:
    layers: dict[str, list[str]] = {}
    for path, layer in reversed(model.named_modules()):
        is_loaded = f"{path}.weight".removeprefix(".") in loaded
        if not (isinstance(layer, Convolution) and is_loaded):
            continue
        if difference := window_difference(layer.form, source):
            layers.setdefault(difference, []).append(path or "the layer")
    if layers:
        listed = "; ".join(f"{', '.join(paths)}: {why}" for why, paths in layers.items())
        raise ValueError(
            f"these layers would not compute what {source} does with these weights. {listed}. To "
            "load them all the same, pass the result of convert_state_dict to load_weights"
        )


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
    is always a ValueError, and so is a convolution whose window cannot have been the source's.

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
    _check_windows(model, shared, source_named(source))
    model.load_weights(
        [(key, converted[key].astype(own[key].dtype)) for key in shared], strict=False
    )
    return report
