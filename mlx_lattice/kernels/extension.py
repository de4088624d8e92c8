"""Loads the compiled extension, or says what to do about it."""

import importlib
import os
from typing import Any

import mlx.core as mx

_REBUILD = "Rebuild it: run `make test` in the checkout, or `pip install --force-reinstall PATH`."


def _load() -> Any:
    try:
        built_for = importlib.import_module("mlx_lattice._build").MLX_VERSION
    except ModuleNotFoundError:
        raise ImportError(
            "this copy of mlx_lattice has no compiled extension. If you ran `pip install .` and "
            "started Python in the checkout, it found the unbuilt source first: change directory, "
            "or install with `pip install -e .`"
        ) from None
    running = getattr(mx, "__version__", "unknown")
    if built_for != running:
        raise ImportError(
            f"mlx_lattice was built for MLX {built_for}, but MLX {running} is installed. Run "
            f"`pip install mlx=={built_for}`, or build against your MLX (see docs/backends.md)."
        )
    try:
        return importlib.import_module("mlx_lattice._native")
    except ImportError as error:
        raise ImportError(f"mlx_lattice's extension did not load ({error}). {_REBUILD}") from error


def _default_threads() -> int:
    text = os.environ.get("MLX_LATTICE_THREADS", "").strip()
    if not text:
        affinity = getattr(os, "sched_getaffinity", None)
        return min(len(affinity(0)) if affinity else os.cpu_count() or 1, MAX_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise ValueError(f"MLX_LATTICE_THREADS must be from 1 to {MAX_THREADS}, got {text!r}")
    return int(text)


MAX_THREADS = 256
native = _load()
native.set_thread_count(_default_threads())


def _after_fork() -> None:
    global _forked_with_metal
    _forked_with_metal = _HAS_METAL
    if not _HAS_METAL:
        native.restart_streams()


def refuse_if_forked() -> None:
    """With Metal, even the CPU's buffers are Metal objects, which a forked child must not touch."""
    if _forked_with_metal:
        raise RuntimeError(
            "MLX cannot be used in a forked process on a Mac; start workers with "
            "multiprocessing.get_context('spawn'), or use threads"
        )


def _before_fork() -> None:
    """Work that is still running at the fork would never finish in the child."""
    if not _HAS_METAL:
        mx.synchronize()


_HAS_METAL, _forked_with_metal = mx.metal.is_available(), False
os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
