"""Gradient checkpointing for modules that take and return sparse tensors."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx import nn

from ..core.records import current_listener
from ..core.trees import Skeleton, take_arrays
from ..core.wrappers import Wrapper, modules_in


def _random_key() -> mx.array:
    key: mx.array = mx.random.state[0]  # type: ignore[index]
    return key


def _holding_modules_of(*things: Any) -> nn.Module:
    """One module over those that the things reach, none of them inside another."""
    found = list(modules_in(things))
    inner = {id(part) for module in found for part in module.modules() if part is not module}
    holder = nn.Module()
    holder.parts = [module for module in found if id(module) not in inner]
    return holder


def checkpoint(module: Any, fn: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A function that saves memory in training, by computing its insides again for the gradient.

    It is ``mlx.nn.utils.checkpoint`` for tensors, which may stand anywhere in a tree of arguments
    or results. The second run draws the same random numbers, so dropout keeps its mask, and it
    leaves running statistics alone, so they move once.

    Args:
        module: The module whose parameters get gradients, or a function. A function's own
            modules are those that it is given, is bound to, closes over or names as globals or
            defaults, and the attributes of such objects. Any other array that needs a gradient
            must be an argument.
        fn: What to call, if not ``module`` itself.
    """
    return _Checkpointed(module, fn)


class _Checkpointed(Wrapper):
    def __init__(self, module: Any, fn: Callable[..., Any] | None) -> None:
        super().__init__(module if fn is None else fn, (module, fn))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, module = self._function, self._parts[0]
        if current_listener():  # summary and export follow values, which MLX would hide
            return function(*args, **kwargs)
        holder = _holding_modules_of(module, args, kwargs)
        arrays, skeleton = take_arrays((args, kwargs), whole=nn.Module)
        trainable = holder.trainable_parameters()
        state, key = holder.parameters(), mx.array(_random_key())
        modes = [(layer, layer.training) for layer in holder.modules()]
        returned: list[Skeleton] = []

        def run(parameters: Any, arrays: list[mx.array]) -> list[mx.array]:
            holder.update(parameters)
            args, kwargs = skeleton.filled(arrays)
            results, shape = take_arrays(function(*args, **kwargs))
            returned.append(shape)
            return results

        def once_or_again(parameters: Any, arrays: list[mx.array]) -> list[mx.array]:
            if not returned:
                return run(parameters, arrays)
            later = (
                holder.parameters(),
                mx.array(_random_key()),
                [(m, m.training) for m, _ in modes],
            )
            _restore(holder, state, key, modes)
            try:
                return run(parameters, arrays)
            finally:
                _restore(holder, *later)

        results = mx.checkpoint(once_or_again)(trainable, arrays)
        return returned[0].filled(results)


def _restore(
    module: nn.Module, parameters: Any, key: mx.array, modes: list[tuple[nn.Module, bool]]
) -> None:
    module.update(parameters)
    _random_key()[:] = key
    for layer, training in modes:  # parents come first
        if layer.training != training:
            layer.train(training)
