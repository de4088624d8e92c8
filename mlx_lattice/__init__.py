"""Sparse tensors, joins, sparse convolution and event-driven products for MLX."""

from importlib.metadata import version

import lazy_loader

__version__ = version("mlx-lattice")

# The names in __init__.pyi are imported on first use, so that the command's help needs no MLX.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)

# A star import must not hide Python's own compile and eval, or PyTorch.
__all__ = sorted({*_names, "__version__"} - {"compile", "eval", "torch"})


def __dir__() -> list[str]:
    return sorted({*_names, *globals()})
