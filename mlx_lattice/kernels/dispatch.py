"""Chooses the back end."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import version
from typing import Any

import mlx.core as mx

from . import extension
from .backends import Backend, cpu, plans, portable
from .backends.metal import checked
from .tables import Table
from .threads import refuse_if_forked

BACKENDS = ("metal", "native", "portable")
_VERSION = version("mlx-lattice")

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
        return cpu.kernels()
    return portable


def backend_name() -> str:
    """The back end that runs now: ``'portable'`` too where the native one did not load."""
    if backend() is portable:
        return "portable"
    return _requested() or _default()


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


def backend_info() -> dict[str, Any]:
    """The version, the back end in use, and the Metal kernels that fell back, with the cause.

    ``instruction_set`` is None if the native kernels cannot run, and ``native_problem`` says why.
    """
    name, native = _requested() or _default(), extension.native
    return {
        "version": _VERSION,
        "capabilities": {"cpu": True, "metal": mx.metal.is_available(), "mlir": True},
        "backend": "portable" if name == "native" and native is None else name,
        "device": mx.default_device().type.name,
        "instruction_set": native and native.instruction_set(),
        "native_problem": extension.WHY_NOT_NATIVE,
        "threads": extension.geometry.thread_count(),
        "fallbacks": checked.failures(),
    }
