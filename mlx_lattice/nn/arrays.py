"""Reads and writes a model's arrays as one list."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx import nn

from ..kernels import alias

_STATISTICS = ("running_mean", "running_var")


def _is_learned(key: Any, array: mx.array) -> bool:
    """``unfreeze`` on a parent also thaws running statistics, packed weights and indices."""
    return key not in _STATISTICS and mx.issubdtype(array.dtype, mx.inexact)


class ModelArrays:
    """Where some of a model's arrays are kept. MLX's tree functions would walk it for every use."""

    def __init__(
        self, model: nn.Module, tree: Any, wanted: Callable[[Any, mx.array], bool] | None = None
    ) -> None:
        self._places: list[tuple[Any, Any]] = []
        self._wanted = wanted
        self.names: list[str] = []
        self._find(model, tree, "")

    @classmethod
    def trainable(cls, model: nn.Module) -> "ModelArrays":
        return cls(model, model.trainable_parameters(), _is_learned)

    def _find(self, holder: Any, tree: Any, prefix: str) -> None:
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if isinstance(child, dict | list):
                self._find(holder[key], child, f"{prefix}{key}.")
            elif isinstance(child, mx.array) and (not self._wanted or self._wanted(key, child)):
                self._places.append((holder, key))
                self.names.append(f"{prefix}{key}")

    def read(self) -> list[mx.array]:
        return [alias(holder[key]) for holder, key in self._places]

    def write(self, arrays: Sequence[mx.array]) -> None:
        for (holder, key), array in zip(self._places, arrays, strict=True):
            holder[key] = array
