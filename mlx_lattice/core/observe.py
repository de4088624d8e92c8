"""Makes a function that computes with kernels or raw MLX ops visible to ``summary`` and export."""

import functools
from collections.abc import Callable

import mlx.core as mx
from mlx.utils import tree_flatten

from ..kernels import Identity
from .records import Opaque, Record, current_listener, recording
from .tensor import SparseTensor, value_of


def _leaves(tree: object) -> list[SparseTensor | mx.array]:
    leaves = (leaf for _, leaf in tree_flatten(tree))  # type: ignore[str-unpack]
    return [leaf for leaf in leaves if isinstance(leaf, SparseTensor | mx.array)]


def primitive[**P, R](op: Callable[P, R]) -> Callable[P, R]:
    """A decorator that lists an op of your own in ``summary``, under the function's name.

    Export then refuses the op by that name, since the artifact dialect lacks it. A function whose
    result comes straight from other ops needs no decorator, and is not changed by one: its parts
    are listed and exported.
    """

    @functools.wraps(op)
    def marked(*args: P.args, **kwargs: P.kwargs) -> R:
        if (listener := current_listener()) is None:
            return op(*args, **kwargs)
        given = _leaves([args, kwargs])
        known = [value_of(leaf).array for leaf in given]

        def forward(record: Record) -> None:
            known.append(record.result.array)
            listener(record)

        with recording(forward):
            result = op(*args, **kwargs)
        accounted = set(map(Identity, known))
        fresh = (leaf for leaf in _leaves(result) if not any(leaf is other for other in given))
        for value in map(value_of, fresh):
            if Identity(value.array) not in accounted:
                arrays = tuple(leaf for leaf in given if isinstance(leaf, mx.array))
                listener(Opaque(op.__name__, value, arrays))
                break
        return result

    return marked
