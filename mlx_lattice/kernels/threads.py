"""How many CPU threads run, and what becomes of them in a forked process."""

import os
import sys

import mlx.core as mx

from .extension import geometry, native
from .machine import sysctl

MAX_THREADS = 256


def set_num_threads(count: int) -> None:
    """Set the number of CPU threads, from 1 to 256.

    It starts at ``MLX_LATTICE_THREADS``, or else at one per core, apart from a Mac's efficiency
    cores.
    """
    if not isinstance(count, int) or not 1 <= count <= MAX_THREADS:
        raise ValueError(f"the thread count must be from 1 to {MAX_THREADS}, got {count!r}")
    geometry.set_thread_count(count)


def _cores() -> int:
    if sys.platform != "darwin":
        return len(os.sched_getaffinity(0))
    # A task on an efficiency core would make the others wait.
    levels = [f"hw.perflevel{i}" for i in range(int(sysctl("hw.nperflevels") or 0))]
    fast = [level for level in levels if sysctl(f"{level}.name") != "Efficiency"]
    return sum(int(sysctl(f"{level}.physicalcpu")) for level in fast) or os.cpu_count() or 1


def _default_threads() -> int:
    text = os.environ.get("MLX_LATTICE_THREADS", "").strip()
    if not text:
        return min(_cores(), MAX_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise ValueError(f"MLX_LATTICE_THREADS must be from 1 to {MAX_THREADS}, got {text!r}")
    return int(text)


def refuse_if_forked() -> None:
    """Raise in a forked child in which MLX would crash or wait for ever."""
    if _stranded:
        where = "on a Mac" if mx.metal.is_available() else "without the native CPU kernels"
        raise RuntimeError(
            f"MLX cannot be used in a forked process {where}; start workers with "
            "multiprocessing.get_context('spawn'), or use threads"
        )


def _before_fork() -> None:
    """Work that is still running at the fork would never finish in the child."""
    if _SURVIVES_FORK:
        mx.synchronize()


def _after_fork() -> None:
    global _stranded
    _stranded = not _SURVIVES_FORK
    if _SURVIVES_FORK:
        native.restart_streams()


# With Metal, even the CPU's buffers are Metal objects, which a forked child must not touch.
_SURVIVES_FORK, _stranded = native is not None and not mx.metal.is_available(), False
os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
set_num_threads(_default_threads())
