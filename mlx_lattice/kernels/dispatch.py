"""Chooses the back end."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import version
from typing import Any

import mlx.core as mx

from .backends import Backend, native, plans, portable
from .backends.metal import checked
from .extension import MAX_THREADS, refuse_if_forked
from .extension import native as extension
from .tables import Table

BACKENDS = ("metal", "native", "portable")

_chosen: ContextVar[str | None] = ContextVar("backend", default=None)


def _known(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}, got {name!r}")
    return name


def _requested() -> str | None:
    if name := _chosen.get():
        return name
    name = os.environ.get("MLX_LATTICE_BACKEND")
    return _known(name, "MLX_LATTICE_BACKEND") if name else None


def _default() -> str:
    if mx.default_device().type == mx.DeviceType.cpu:
        return "native"
    return "metal" if mx.metal.is_available() else "portable"


def backend() -> Backend:
    """The kernels to run now. Metal falls back kernel by kernel, unless it was asked for."""
    refuse_if_forked()
    requested = _requested()
    name = requested or _default()
    if name == "metal":
        return checked.STRICT if requested else checked.FORGIVING
    if name == "native":
        return native
    return portable


def plan_ahead(table: Table) -> None:
    """Build now what a convolution on ``table`` and its gradients would on first use."""
    both = [table] if table.symmetric else [table, table.inverse]
    if (_requested() or _default()) == "metal" and table.neighbours is not None:
        for side in both:
            plans.for_convolution(side)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's kernels on ``'metal'``, ``'native'`` or ``'portable'`` inside the block.

    The choice is made when an op is called or differentiated, not when it is evaluated.
    """
    token = _chosen.set(_known(name, "the back end"))
    try:
        yield
    finally:
        _chosen.reset(token)


def set_num_threads(count: int) -> None:
    """Set the number of CPU threads, which starts at ``MLX_LATTICE_THREADS`` or one per core."""
    if not isinstance(count, int) or not 1 <= count <= MAX_THREADS:
        raise ValueError(f"the thread count must be from 1 to {MAX_THREADS}, got {count!r}")
    extension.set_thread_count(count)


def backend_info() -> dict[str, Any]:
    """The version, the back end in use, and the Metal kernels that fell back, with the cause."""
    return {
        "version": version("mlx-lattice"),
        "capabilities": {"cpu": True, "metal": mx.metal.is_available(), "mlir": True},
        "backend": _requested() or _default(),
        "device": mx.default_device().type.name,
        "instruction_set": extension.instruction_set(),
        "threads": extension.thread_count(),
        "fallbacks": checked.failures(),
    }
