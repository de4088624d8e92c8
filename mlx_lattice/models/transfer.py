"""Takes a model's weights over to the same model for other classes."""

import mlx.core as mx
from mlx.nn import Module
from mlx.utils import tree_flatten

from .attributes import fixed_arrays, unpack_into


def inherit(
    model: Module,
    wider: Module,
    start: Module,
    old: tuple[int, ...],
    new: tuple[int, ...],
) -> None:
    """Load the weights of ``start``, a model for the ``old`` classes.

    ``wider`` is the same model with one more class, which shows where the classes lie. A class
    that is new keeps its first weights.
    """
    own, other, weights = (dict(tree_flatten(m.parameters())) for m in (model, wider, start))
    taken = []
    for name, array in own.items():
        axes = [
            i for i, sizes in enumerate(zip(array.shape, other[name].shape)) if len(set(sizes)) > 1
        ]
        if not axes:
            taken.append((name, weights[name]))
        elif len(axes) == 1 and array.shape[axes[0]] == len(new):
            rows = [old.index(code) if code in old else len(old) + i for i, code in enumerate(new)]
            both = mx.concatenate([weights[name], array], axis=axes[0])
            taken.append((name, mx.take(both, mx.array(rows), axis=axes[0])))
    model.load_weights(taken, strict=False)
    (fixed, listing), earlier = fixed_arrays(model), fixed_arrays(start)[0]
    alike = {n: a for n, a in earlier.items() if n in fixed and fixed[n].shape == a.shape}
    unpack_into(model, fixed | alike, listing)
