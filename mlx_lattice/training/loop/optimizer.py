"""Has an optimizer update a model, as one vector where it can."""

from typing import Any

import mlx.core as mx
from mlx import nn, optimizers
from mlx.utils import tree_flatten, tree_unflatten

from ...kernels import AdamLaw, adam_step, concatenate, cut_like
from ...nn.arrays import ModelArrays

type Layout = list[tuple[str, int]]
"""The name and the size of each parameter that an optimizer's state is for."""

_VECTOR = "all"


class FusedAdamW(optimizers.AdamW):
    """MLX's ``AdamW``, with its arguments and its state, at a fraction of the cost on a CPU.

    Each float32 array takes one kernel in place of a dozen passes. ``fit`` and ``train_step`` give
    it all parameters as one vector, and so one kernel serves a whole model.

    Args:
        learning_rate: A number or a schedule.
        betas: What the two running means keep of themselves.
        eps: Keeps the divisor from 0.
        weight_decay: A weight loses this times the learning rate of itself in each step.
        bias_correction: Whether the means are corrected for starting at 0.
    """

    def apply_gradients(self, gradients: dict[Any, Any], parameters: dict[Any, Any]) -> Any:
        """The ``parameters`` after one step down the ``gradients``, which are a tree like them."""
        self._rates: mx.array | None = None
        return super().apply_gradients(gradients, parameters)

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: dict[Any, Any]) -> Any:
        """One ``parameter`` after a step down its ``gradient``. Its ``state`` is updated."""
        arrays = parameter, gradient, state["m"], state["v"]
        if any(array.dtype != mx.float32 for array in arrays):
            return super().apply_single(gradient, parameter, state)
        if self._rates is None:
            rate = self.learning_rate.astype(mx.float32)
            first, second = (
                1 - beta**self.step if self.bias_correction else 1.0 for beta in self.betas
            )
            self._rates = mx.stack(
                [1 - rate * self.weight_decay, rate / first, mx.rsqrt(mx.array(second))]
            )
        law = AdamLaw(*self.betas, self.eps)  # type: ignore[call-arg]
        results = adam_step([*(array.reshape(-1) for array in arrays), self._rates], law)
        after, state["m"], state["v"] = (array.reshape(parameter.shape) for array in results)
        return after


_PLAIN = "SGD RMSprop Adagrad AdaDelta Adam AdamW Adamax Lion"
_ELEMENTWISE = {FusedAdamW, *(getattr(optimizers, name) for name in _PLAIN.split())}


def kind_of(optimizer: optimizers.Optimizer) -> str:
    """The class of MLX's that gives an optimizer's state its meaning, or those of its groups."""
    if isinstance(optimizer, optimizers.MultiOptimizer):
        return " + ".join(map(kind_of, optimizer.optimizers))
    return next(c.__name__ for c in type(optimizer).__mro__ if c.__module__.startswith("mlx."))


def layout_of(optimizer: optimizers.Optimizer) -> Layout | None:
    layout: Layout | None = getattr(optimizer, "lattice_layout", None)
    return layout


def set_layout(optimizer: optimizers.Optimizer, layout: Layout | None) -> None:
    vars(optimizer)["lattice_layout"] = layout


def _takes_one_vector(optimizer: optimizers.Optimizer) -> bool:
    """If it treats every number alike, and has not yet been used on a tree."""
    if type(optimizer) not in _ELEMENTWISE:
        return False
    trees = [key for key, value in optimizer.state.items() if not isinstance(value, mx.array)]
    return trees in ([], [_VECTOR])


def _recut(vector: mx.array, old: Layout, new: Layout) -> mx.array:
    """A parameter that was frozen until now starts with no history."""
    parts, start = {}, 0
    for entry in old:
        parts[entry], start = vector[start : start + entry[1]], start + entry[1]
    return mx.concatenate([parts.get(entry, mx.zeros(entry[1], vector.dtype)) for entry in new])


def update(
    optimizer: optimizers.Optimizer, model: nn.Module, places: ModelArrays, gradient: mx.array
) -> None:
    """One step on the arrays at ``places``. ``gradient`` is all of theirs as one vector."""
    parameters, earlier = places.read(), layout_of(optimizer)
    layout = [(name, p.size) for name, p in zip(places.names, parameters)]
    set_layout(optimizer, layout)
    if _takes_one_vector(optimizer):  # MLX's cost per op would otherwise exceed the arithmetic
        if earlier and earlier != layout and (state := optimizer.state.get(_VECTOR)):
            state |= {key: _recut(vector, earlier, layout) for key, vector in state.items()}
        after = optimizer.apply_gradients({_VECTOR: gradient}, {_VECTOR: concatenate(parameters)})
        places.write(cut_like(after[_VECTOR], parameters))
        return
    # Like a stored state, these trees have a list where the model has a dict with numbered keys.
    grads, values = (
        tree_unflatten(list(zip(places.names, arrays)))
        for arrays in (cut_like(gradient, parameters), parameters)
    )
    if earlier != layout:
        _make_room(optimizer, grads)
    if type(optimizer).update is not optimizers.Optimizer.update:
        optimizer.update(model, grads)
        return
    found = dict(tree_flatten(optimizer.apply_gradients(grads, values)))
    places.write([found.get(name, old) for name, old in zip(places.names, parameters)])


def spread_state(optimizer: optimizers.Optimizer, model: nn.Module) -> None:
    """Turn a state of one vector into the tree that ``optimizer.update`` needs."""
    layout, shaped = layout_of(optimizer), dict(tree_flatten(model.parameters()))
    if not (layout and _takes_one_vector(optimizer) and _VECTOR in optimizer.state):
        return
    state, names = dict(optimizer.state), [name for name, _ in layout]
    parts = [
        (f"{name}.{key}", part)
        for key, vector in state.pop(_VECTOR).items()
        for name, part in zip(names, cut_like(vector, [shaped[name] for name in names]))
    ]
    optimizer.state = state | dict(tree_unflatten(parts))


def _make_room(optimizer: optimizers.Optimizer, grads: Any) -> None:
    """Give thawed parameters a state, and drop that of frozen ones, which ``init`` stumbles on."""
    names = tuple(f"{name}." for name in dict(tree_flatten(grads)))
    for own in getattr(optimizer, "optimizers", [optimizer]):
        state = dict(tree_flatten(own.state))
        kept = [(k, v) for k, v in state.items() if "." not in k or k.startswith(names)]
        own.state = tree_unflatten(kept) or {}
    optimizer.init(grads)
