"""What a model holds beside its parameters: settings, fixed arrays and matrices.

Each attribute is described in JSON. A number, a string or None stands for itself, and anything
else is a list that starts with its kind.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Module
from mlx.utils import tree_flatten
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from ..core.window import KernelSpec
from ..events.matrix import Matrix
from ..events.stored import matrix_arguments, matrix_from
from ..nn import BatchNorm, SyncBatchNorm

type Place = tuple[str, str]
"""A layer's path, and the name of one of its attributes."""

ARRAY_PREFIX = "#"  # of the arrays' names, which no parameter's starts with
DATA = {"array", "numpy", "matrix"}  # the kinds that a constructor may draw at random
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
# The mode, the record of the constructor's arguments, and what our layers work out again.
_NOT_SETTINGS = {"_training", "_model_config", "_memory", "_last"}
_TYPES = {
    str(own).removeprefix("mlx.core."): own for own in vars(mx).values() if type(own) is mx.Dtype
}
_DEEPEST = 8


def _code_of(code: CodeType) -> list[Any]:
    constants = [_code_of(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]


def _captured(function: FunctionType) -> list[Any]:
    found = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            found.append(cell.cell_contents)
    return found


class _Describer:
    """``arrays`` gathers those that the descriptions name."""

    def __init__(self, parameters: Mapping[str, mx.array]) -> None:
        self.arrays: dict[str, mx.array] = {}
        self._parameters = parameters

    def _named(self, array: mx.array, path: str) -> str:
        self.arrays[ARRAY_PREFIX + path] = array
        return ARRAY_PREFIX + path

    def __call__(self, value: Any, path: str, depth: int = 0) -> Any:
        def inner(part: Any, step: Any) -> Any:
            return self(part, f"{path}.{step}", depth + 1)

        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Module):
            return ["layer", (BatchNorm if type(value) is SyncBatchNorm else type(value)).__name__]
        if depth > _DEEPEST:
            return ["other"]
        match value:
            case mx.array():
                return (
                    ["parameter"]
                    if path in self._parameters
                    else ["array", self._named(value, path)]
                )
            case np.ndarray() if not value.dtype.hasobject:
                data = mx.array(np.frombuffer(value.tobytes(), np.uint8))
                return [
                    "numpy",
                    self._named(data, path),
                    dtype_to_descr(value.dtype),
                    list(value.shape),
                ]
            case Matrix():
                unit = None if value.unit is None else str(value.unit)
                return ["matrix", type(value).__name__, inner(matrix_arguments(value), "of"), unit]
            case KernelSpec():
                return [
                    "window",
                    inner((value.size, value.stride, value.padding, value.dilation), 0),
                ]
            case dict():
                return ["dict", [[inner(k, "key"), inner(v, k)] for k, v in value.items()]]
            case set():
                return ["set", [inner(item, i) for i, item in enumerate(sorted(value, key=repr))]]
            case list() | tuple():
                kind = "list" if isinstance(value, list) else "tuple"
                return [kind, [inner(item, i) for i, item in enumerate(value)]]
            case MethodType():
                return ["other", value.__qualname__]
            case FunctionType():
                bound = value.__defaults__, value.__kwdefaults__, _captured(value)
                return ["other", value.__qualname__, _code_of(value.__code__), inner(bound, "of")]
            case partial():
                return ["other", "partial", inner((value.func, value.args, value.keywords), "of")]
            case mx.Dtype():
                return ["type", str(value).removeprefix("mlx.core.")]
        fields = getattr(value, "__dict__", None)
        if fields is not None and not isinstance(value, type):
            return ["other", type(value).__qualname__, inner(dict(fields), "of")]
        has_own_text = any("__repr__" in vars(kind) for kind in type(value).__mro__[:-1])
        if has_own_text and not callable(value):
            return ["other", repr(value)]
        return ["other", str(type(value)), getattr(value, "__name__", None)]


def _attributes(model: Module) -> Iterator[tuple[Place, Any]]:
    for path, layer in model.named_modules():
        for name, value in (*vars(layer).items(), *layer.items()):
            is_ranks = name == "group" and isinstance(layer, SyncBatchNorm)
            if name not in _NOT_SETTINGS and not is_ranks:
                yield (path, name), value


def describe(
    model: Module, parameters: Mapping[str, mx.array]
) -> tuple[dict[Place, Any], dict[str, mx.array]]:
    """Each attribute's description, and the arrays that they name."""
    describer = _Describer(parameters)
    described = {place: describer(value, dotted(place)) for place, value in _attributes(model)}
    return described, describer.arrays


def dotted(place: Place) -> str:
    return ".".join(place).removeprefix(".")


def kinds_in(description: Any) -> set[str]:
    """The kinds of all the values that a description holds."""
    match description:
        case ["list" | "tuple" | "set" as kind, items]:
            return {kind}.union(*map(kinds_in, items))
        case ["dict", pairs]:
            return {"dict"}.union(*(kinds_in(part) for pair in pairs for part in pair))
        case ["other", str(), ["dict", _] as fields]:
            return {"other"} | kinds_in(fields)
        case [str(kind), *_]:
            return {kind}
    return set()


def _part(built: Any, step: Any) -> Any:
    try:
        return built[step] if isinstance(built, list | tuple | dict) else None
    except LookupError:
        return None


def _in_dict_like(built: Any, entries: dict[Any, Any]) -> dict[Any, Any]:
    """A ``defaultdict``, say, stays one."""
    if not isinstance(built, dict) or isinstance(built, Module):
        return entries
    alike = copy(built)
    alike.clear()
    alike.update(entries)
    return alike


def _value(description: Any, arrays: Mapping[str, mx.array], built: Any = None) -> Any:
    """What a description stands for. That which no file holds is taken from ``built``."""
    match description:
        case None | bool() | int() | float() | str():
            return description
        case ["array", name]:
            return arrays[name]
        case ["numpy", name, dtype, shape]:
            return np.frombuffer(bytearray(arrays[name]), descr_to_dtype(dtype)).reshape(shape)
        case ["type", name]:
            return _TYPES[name]
        case ["matrix", kind, arguments, unit]:
            matrix = matrix_from(kind, _value(arguments, arrays))
            matrix.unit = None if unit is None else getattr(built, "unit", None)
            return matrix
        case ["window", parts]:
            size, *others = _value(parts, arrays)
            return KernelSpec(size, *others, dimension=len(size))
        case ["dict", pairs]:
            keyed = ((_value(key, arrays), item) for key, item in pairs)
            entries = {key: _value(item, arrays, _part(built, key)) for key, item in keyed}
            return _in_dict_like(built, entries)
        case [kind, items] if kind in _CONTAINERS:
            values = [_value(item, arrays, _part(built, i)) for i, item in enumerate(items)]
            is_named_tuple = kind == "tuple" and hasattr(built, "_make")
            return built._make(values) if is_named_tuple else _CONTAINERS[kind](values)
    return built


def restore(model: Module, described: Mapping[Place, Any], arrays: Mapping[str, mx.array]) -> None:
    """Set these attributes of a model that was just built."""
    layers = dict(model.named_modules())
    for (path, name), description in described.items():
        layer = layers[path]
        if name.startswith("__") or callable(getattr(type(layer), name, None)):
            raise ValueError(f"{dotted((path, name))} is not a setting")
        value = _value(description, arrays, vars(layer).get(name, layer.get(name)))
        setattr(layer, name, value)


def packed(
    described: Mapping[Place, Any], arrays: Mapping[str, mx.array]
) -> tuple[dict[str, mx.array], dict[str, str]]:
    """For a safetensors file: the arrays that these attributes name, and the metadata."""
    text = json.dumps([[*place, value] for place, value in described.items()])
    named = {name: array for name, array in arrays.items() if json.dumps(name) in text}
    return named, {"attributes": text}


def unpack_into(model: Module, arrays: Mapping[str, mx.array], metadata: Mapping[str, str]) -> None:
    listed = json.loads(metadata.get("attributes", "[]"))
    restore(model, {(layer, name): value for layer, name, value in listed}, arrays)


def fixed_arrays(model: Module) -> tuple[dict[str, mx.array], dict[str, str]]:
    """The arrays that are no parameters, as from ``packed``; nothing if there are none."""
    described, arrays = describe(model, dict(tree_flatten(model.parameters())))
    kinds = {place: kinds_in(description) for place, description in described.items()}
    data = [place for place, own in kinds.items() if own & DATA and "other" not in own]
    return packed({place: described[place] for place in data}, arrays) if data else ({}, {})


def without_fixed(arrays: Mapping[str, mx.array]) -> dict[str, mx.array]:
    return {name: array for name, array in arrays.items() if not name.startswith(ARRAY_PREFIX)}
