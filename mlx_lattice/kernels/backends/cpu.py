"""The back end that stands for the CPU: the native one if it loaded, and else the portable one."""

import functools

from .. import extension
from ..advice import warn
from . import Backend, native, portable

_REBUILD = "bash scripts/rebuild.sh"

available: Backend = portable if extension.native is None else native


@functools.cache
def kernels() -> Backend:
    """``available``, with a warning the first time if that is the slow one."""
    if extension.native is None:
        warn(
            f"mlx_lattice's CPU kernels are not in use, because {extension.WHY_NOT_NATIVE}. The "
            f"portable path gives the same results, but is slow. Run `pip install "
            f"mlx=={extension.BUILT_FOR}`, or rebuild for your MLX: run `{_REBUILD}` in a clone "
            "of mlx-lattice, with this environment active.",
        )
    return available
