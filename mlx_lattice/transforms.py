"""MLX's ``eval`` and ``compile``, for trees that hold sparse tensors."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from .core.coordinates import Coordinates
from .core.point_tensor import PointGeometry
from .core.records import current_listener
from .core.trees import Skeleton, Slot, take_arrays
from .core.wrappers import Wrapper, modules_in

__all__ = ["compile", "eval"]

KEPT_TRACES = 4


def eval(*trees: Any) -> None:
    """``mx.eval``, which would pass over a ``SparseTensor`` without a word.

    Args:
        trees: Tensors and arrays, or lists, tuples, dicts, dataclasses and modules that hold them.
    """
    mx.eval(take_arrays(trees)[0])


def _signature(tree: Any) -> Any:
    """All of a skeleton that a trace depends on. MLX itself tells shapes and types apart."""
    if isinstance(tree, Slot):
        return tree.coordinates, tree.batches
    if isinstance(tree, list | tuple):
        return type(tree), *map(_signature, tree)
    if isinstance(tree, dict):
        mode = isinstance(tree, Module) and tree.training
        return type(tree), mode, *((key, _signature(value)) for key, value in tree.items())
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return type(tree), *(_signature(getattr(tree, f.name)) for f in dataclasses.fields(tree))
    if tree is None or isinstance(
        tree, bool | int | float | str | mx.Dtype | Coordinates | PointGeometry
    ):
        return type(tree), tree
    raise ValueError(
        "a compiled function takes tensors, arrays, coordinate sets, numbers, strings and trees of "
        f"them, got {type(tree).__name__}; convert it, or close over it"
    )


class _Opaque:
    """Carries a skeleton through MLX, which would look inside a tuple."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton


def compile[**P, R](fun: Callable[P, R], inputs: Any = None, outputs: Any = None) -> Callable[P, R]:
    """``mx.compile`` for a function that takes or returns tensors, anywhere in a tree.

    A trace belongs to the coordinate sets that it was made with, so this pays only where the same
    tensors' coordinates come back with new features. The four traces used last are kept, and keep
    their coordinate sets alive. A layer's change between training and evaluation mode makes a new
    trace; as in MLX, a change to any other attribute does not.

    Args:
        fun: The function or module. Its output rows must not depend on the features.
        inputs: State that ``fun`` reads, such as ``model.state``, as for ``mx.compile``.
        outputs: State that ``fun`` changes, likewise.
    """
    return _Compiled(fun, inputs, outputs)


class _Compiled(Wrapper):
    def __init__(self, fun: Callable[..., Any], inputs: Any, outputs: Any) -> None:
        super().__init__(fun, (fun, inputs, outputs))
        self._traces: dict[Hashable, Any] = {}

    @functools.cached_property
    def _layers(self) -> list[Module]:
        """Looked for at the first call, when all that the function names exists."""
        return [layer for module in modules_in(self._parts) for layer in module.modules()]

    def _trace(self, skeleton: Skeleton) -> Any:
        fun, inputs, outputs = self._parts

        def on_arrays(arrays: list[mx.array]) -> tuple[list[mx.array], _Opaque]:
            args, kwargs = skeleton.filled(arrays)
            results, returned = take_arrays(fun(*args, **kwargs))
            return results, _Opaque(returned)

        return mx.compile(on_arrays, inputs=inputs, outputs=outputs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current_listener():  # summary and export must see each op run
            return self._function(*args, **kwargs)
        (arrays, skeleton), traces = take_arrays((args, kwargs)), self._traces
        key = _signature(skeleton.tree), tuple(layer.training for layer in self._layers)
        traces[key] = function = traces.pop(key, None) or self._trace(skeleton)
        for stale in list(traces)[:-KEPT_TRACES]:
            traces.pop(stale, None)
        results, returned = function(arrays)
        return returned.skeleton.filled(results)
