"""Loads the two compiled modules, or says what to do about them.

``geometry`` is always there. ``native``, the CPU kernels, is None under an MLX that they were not
built for, and ``WHY_NOT_NATIVE`` then says so.
"""

import importlib
from typing import Any

import mlx.core as mx
import numpy as np


def _built_for() -> str:
    try:
        return str(importlib.import_module("mlx_lattice._build").MLX_VERSION)
    except ModuleNotFoundError:
        raise ImportError(
            "this copy of mlx_lattice has no compiled extension. If you ran `pip install .` and "
            "started Python in the checkout, it found the unbuilt source first: change directory, "
            "or install with `pip install -e .`"
        ) from None


def _load_geometry() -> Any:
    try:
        return importlib.import_module("mlx_lattice._geometry")
    except ImportError as error:
        raise ImportError(
            f"mlx_lattice's extension did not load ({error}). Rebuild it: run `make test` in the "
            "checkout, or `pip install --force-reinstall PATH`."
        ) from error


def _load_kernels() -> tuple[Any, str | None]:
    running = getattr(mx, "__version__", "unknown")
    if running != BUILT_FOR:
        return None, f"they were built for MLX {BUILT_FOR}, but MLX {running} is installed"
    try:
        return importlib.import_module("mlx_lattice._kernels"), None
    except ImportError as error:
        return None, f"they did not load ({error})"


def _allocate(shape: tuple[int, ...], dtype: str) -> mx.array:
    """An evaluated array for geometry to fill. It has no stream, so any thread may use it."""
    return mx.array(np.empty(shape, dtype))


BUILT_FOR = _built_for()
geometry = _load_geometry()
native, WHY_NOT_NATIVE = _load_kernels()
geometry.set_allocator(_allocate if native is None else native.uninitialized)
