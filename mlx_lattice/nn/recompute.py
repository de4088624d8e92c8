"""Gradient checkpointing for modules that take and return sparse tensors."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx import nn

from ..core.trees import Skeleton, take_arrays


def _random_key() -> mx.array:
    key: mx.array = mx.random.state[0]  # type: ignore[index]
    return key


def checkpoint(module: Any, fn: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A function that saves memory in training, by computing its insides again for the gradient.

    It is ``mlx.nn.utils.checkpoint`` for tensors, which may stand anywhere in a tree of arguments
    or results. The second run draws the same random numbers, so dropout keeps its mask, and it
    leaves running statistics alone, so they move once.

    Args:
        module: The module whose parameters get gradients, or a function that has none.
        fn: What to call, if not ``module`` itself.
    """
    function = module if fn is None else fn
    holder = module if isinstance(module, nn.Module) else nn.Module()

    @functools.wraps(function, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        arrays, skeleton = take_arrays((args, kwargs))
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

    return checkpointed


def _restore(
    module: nn.Module, parameters: Any, key: mx.array, modes: list[tuple[nn.Module, bool]]
) -> None:
    module.update(parameters)
    _random_key()[:] = key
    for layer, training in modes:  # parents come first
        if layer.training != training:
            layer.train(training)
