"""Builds a model from a name and a JSON configuration."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Module

MAX_DEPTH = 256
"""The blocks of a stage."""

_MODELS: dict[str, type[Module]] = {}
_TASKS: dict[type[Module], str | None] = {}


def _plain(name: str) -> str:
    return str(name).lower().replace("_", "").replace("-", "")


def _json_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | mx.array | range):
        return np.asarray(value).tolist()
    raise TypeError(f"{type(value).__name__} cannot be written as JSON")


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        if odd := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"JSON would turn the key {odd[0]!r} into a string")
        value = list(value.values())
    for part in value if isinstance(value, list | tuple) else ():
        _check_keys(part)


def register_model[M: type[Module]](*aliases: str, task: str | None = None) -> Callable[[M], M]:
    """A class decorator that enters a model in the registry, under its class's name.

    Its instances then remember their constructor's arguments, which must be JSON values if the
    model is to be saved. Names are compared without case, hyphens and underscores.

    Args:
        aliases: Further names for it.
        task: ``'segmentation'`` if it takes ``in_channels`` and ``out_channels``, and maps a
            ``SparseTensor`` to scores on the same rows.
    """

    def register(model: M) -> M:
        for name in map(_plain, (model.__name__, *aliases)):
            taken = _MODELS.get(name, model)
            if (taken.__module__, taken.__qualname__) != (model.__module__, model.__qualname__):
                raise ValueError(f"the name {name!r} is taken by {taken.__name__}")
            _MODELS[name] = model
        construct: Any = model.__init__
        _TASKS[model] = task
        signature = inspect.signature(construct)

        @functools.wraps(construct)
        def remembering(self: Module, *args: Any, **kwargs: Any) -> None:
            construct(self, *args, **kwargs)
            bound = signature.bind(self, *args, **kwargs)
            bound.apply_defaults()
            config: dict[str, Any] = {}
            for name, value in list(bound.arguments.items())[1:]:
                spread = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
                config |= value if spread else {name: value}
            vars(self)["_model_config"] = config  # beside the parameters, not among them

        model.__init__ = remembering  # type: ignore[method-assign]
        return model

    return register


def model_names(task: str | None = None) -> list[str]:
    """The names of the registered models; with ``task='segmentation'``, of those that segment."""
    models = dict.fromkeys(_MODELS.values())
    return sorted(model.__name__ for model in models if task in (None, _TASKS[model]))


def model_class(name: str) -> type[Module]:
    """The registered class of this name or alias; any other is a ValueError that lists them."""
    if _plain(name) not in _MODELS:
        raise ValueError(
            f"there is no model {name!r}; the registry has {', '.join(model_names())}. Import the "
            "module that registers your own first."
        )
    return _MODELS[_plain(name)]


def build_model(name: str, config: Mapping[str, Any] | str = "{}") -> Any:
    """A new model with fresh weights.

    Args:
        name: One of ``model_names()``, in any case.
        config: The constructor's arguments by name, as a mapping or as JSON text.
    """
    model = model_class(name)
    try:
        arguments = json.loads(config) if isinstance(config, str) else config
        return model(**arguments)
    except (TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"the configuration does not fit {model.__name__}: {error}") from None


def model_config(model: Module) -> tuple[str, dict[str, Any]]:
    """The name and the configuration from which ``build_model`` makes one like this model."""
    if type(model) not in _TASKS:
        raise ValueError(f"{type(model).__name__} is not in the registry; see register_model")
    try:
        _check_keys(vars(model)["_model_config"])
        text = json.dumps(vars(model)["_model_config"], default=_json_value)
    except TypeError as error:
        raise ValueError(
            f"an argument of {type(model).__name__} cannot be saved: {error}"
        ) from None
    return type(model).__name__, json.loads(text)
