"""PyTorch's row-wise functions, on a tensor's features."""

from functools import partial
from typing import Any

from torch.nn import functional

from .tensor import Features

__all__ = [
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu", "hardswish"),
    *("sigmoid", "tanh", "softplus", "softmax", "log_softmax", "dropout", "linear", "normalize"),
]


def _on_features(name: str, input: Features, *args: Any, **kwargs: Any) -> Features:
    return input.like(getattr(functional, name)(input.F, *args, **kwargs))


globals().update({name: partial(_on_features, name) for name in __all__})
