"""Gradient checkpointing for modules that take and return sparse tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx import nn

from ..core.records import current_listener
from ..core.state import State, keeping_random_state, random_key
from ..core.trees import Skeleton, take_arrays
from ..core.wrappers import Wrapper, modules_named_in
from ..kernels import alias, may_be_in_transform, native, warn

type _Run = Callable[[Sequence[mx.array]], tuple[list[mx.array], Skeleton]]


def checkpoint(module: Any, fn: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A function that saves memory in training, by computing its insides again for the gradient.

    It is ``mlx.nn.utils.checkpoint`` for tensors, which may stand anywhere in a tree of arguments
    or results. Its values and gradients are those of the plain call, whatever that reads: dropout
    keeps its mask, and running statistics move once.

    Args:
        module: The layers that are called: a module, a method of one, or a list of modules. A
            plain function in its place names no layers. Unless it is given some as arguments, it
            runs without recomputation, and warns.
        fn: The function to call. Without it, ``module`` itself is called.
    """
    if not callable(module if fn is None else fn):
        raise ValueError("checkpoint needs something to call, as in checkpoint([a, b], function)")
    return _Checkpointed(module, fn)


class _Checkpointed(Wrapper):
    def __init__(self, module: Any, fn: Callable[..., Any] | None) -> None:
        super().__init__(module if fn is None else fn, (module, fn))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Summary and export follow values, which MLX would hide.
        if current_listener() or not may_be_in_transform():
            return self._function(*args, **kwargs)
        layers = modules_named_in([self._parts, args, kwargs])
        if obstacle := self._obstacle(layers):
            warn(f"nn.checkpoint saves no memory here, because {obstacle}")
            return self._function(*args, **kwargs)
        arrays, skeleton = take_arrays((args, kwargs), whole=nn.Module)

        def run(arrays: Sequence[mx.array]) -> tuple[list[mx.array], Skeleton]:
            args, kwargs = skeleton.filled(arrays)
            return take_arrays(self._function(*args, **kwargs), whole=nn.Module)

        return _by_calling_again(run, arrays, layers) if native is None else _by_replay(run, arrays)

    def _obstacle(self, layers: list[nn.Module]) -> str | None:
        if not layers and self._parts[1] is None:
            return "the function came without its layers; call it as checkpoint(layers, function)"
        if native is None and getattr(self._function, "__closure__", None):
            return (
                "under this MLX the function must be called again, and a variable that it closes "
                "over may have changed by then; pass a module or a method of one"
            )
        return None


def _differentiable(arrays: Sequence[mx.array]) -> list[mx.array]:
    """MLX asks for the gradient of every argument, and an index has none."""
    return [a if mx.issubdtype(a.dtype, mx.inexact) else mx.stop_gradient(a) for a in arrays]


def _by_replay(run: _Run, arrays: list[mx.array]) -> Any:
    """The gradient builds the call's graph again, so the Python runs once and hides nothing."""
    starts = list(map(native.new_node, arrays))
    results, skeleton = run(list(map(alias, starts)))
    results = list(map(alias, results))
    starts = native.traced_inputs(starts, results)
    calls = 0

    def again(given: list[mx.array]) -> Any:
        nonlocal calls
        calls += 1
        return results if calls == 1 else native.replay(starts, results, _differentiable(given))

    return skeleton.filled(mx.checkpoint(again)(starts))


def _by_calling_again(run: _Run, arrays: list[mx.array], layers: list[nn.Module]) -> Any:
    """For an MLX whose graph we cannot read.

    The first call sees the arguments and the layers' arrays as constants. So its own graph carries
    the gradient of whatever else it reads, and a second call carries theirs.
    """
    state, key = State(layers), alias(random_key())
    own, count = state.arrays(), len(arrays)
    constants = list(map(mx.stop_gradient, [*arrays, *own]))
    state.put(constants[count:])
    try:
        results, skeleton = run(constants[:count])
    finally:
        after = State(layers)
        originals = dict(zip(map(id, constants[count:]), own))
        stored = [i for i, array in enumerate(after.arrays()) if id(array) not in originals]
        after.put([originals.get(id(array), array) for array in after.arrays()])

    def with_stored(results: list[mx.array]) -> list[mx.array]:
        """What the call left on a layer, such as a further loss, needs its gradient too."""
        held = State(layers).arrays()
        return [*results, *(held[i] for i in stored)]

    calls = 0

    def again(given: list[mx.array], first: list[mx.array]) -> list[mx.array]:
        nonlocal calls
        calls += 1
        if calls == 1:
            return first
        given = _differentiable(given)
        with state.holding(given[count:]), keeping_random_state():
            random_key()[:] = key
            second = with_stored(run(given[:count])[0])
        return [b + (a - mx.stop_gradient(a)) for a, b in zip(first, second)]

    outputs = mx.checkpoint(again)([*arrays, *own], with_stored(results))
    after.put(outputs[len(results) :], stored)
    return skeleton.filled(outputs[: len(results)])
