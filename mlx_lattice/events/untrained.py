"""Notices a matrix that lies on a Module, where MLX does not see its weights."""

import sys
from collections.abc import Iterator
from typing import Any

from mlx.nn import Module

from ..kernels import warn

# Where a gradient of a model's parameters is taken: mlx.nn.value_and_grad, and our own loop.
_DIFFERENTIATING = ("inner_fn", "descend")


def _within(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict) and not isinstance(value, Module):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _within(item)
    else:
        yield value


def _model_being_trained() -> Module | None:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name in _DIFFERENTIATING and isinstance(
            model := frame.f_locals.get("model"), Module
        ):
            return model
    return None


def warn_if_untrained(weights: object) -> bool:
    """``weights`` marks a matrix and its transposes. Says whether a model was looked through."""
    if (model := _model_being_trained()) is None:
        return False
    for path, module in model.named_modules():
        for name, value in (*vars(module).items(), *module.items()):
            if not name.startswith("_") and any(
                getattr(m, "_origin", None) is weights for m in _within(value)
            ):
                warn(
                    f"the matrix {f'{path}.{name}'.lstrip('.')!r} is not among the model's "
                    "parameters, so it is neither trained nor saved; wrap it in nn.EventLinear, "
                    "or start its name with an underscore if it is meant to stay fixed",
                )
    return True
