"""Puts the stand-ins in place, in this process and in those that it spawns."""

import multiprocessing
import multiprocessing.spawn
from collections.abc import Collection
from importlib.util import find_spec
from typing import Any

from . import names

_calls: list[tuple[str | None, tuple[str, ...]]] = []
_preparation = multiprocessing.spawn.get_preparation_data


class _SameCalls:
    """A child unpickles this before it imports the main module."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _install_all, (_calls,)


def _install_all(calls: list[tuple[str | None, tuple[str, ...]]]) -> None:
    for cuda, replace in calls:
        install(cuda, replace=replace)


def _preparation_with_calls(name: str) -> dict[str, Any]:
    return {**_preparation(name), __name__: _SameCalls()}


def install(cuda: str | None = None, *, replace: bool | Collection[str] = False) -> tuple[str, ...]:
    """Lets ``import spconv`` and the like find our stand-ins, and gives the names that now do.

    Call it before the model's code is imported. Worker processes that start later do the same.

    Args:
        cuda: ``'cpu'`` or ``'mps'``: where to send ``.cuda()``, ``device='cuda'`` and the CUDA
            tensors of checkpoints. By default those stay as they are.
        replace: The packages to stand in for although they are really installed, or True for all.
    """
    if find_spec("torch") is None:
        raise ImportError("this needs PyTorch: pip install 'mlx-lattice[torch]'")
    from . import devices

    if isinstance(replace, bool):
        replace = names.PACKAGES if replace else ()
    replaced = (replace,) if isinstance(replace, str) else tuple(replace)
    devices.check(cuda)
    served = names.register(replaced)
    if cuda:
        devices.redirect(cuda)
    _calls.append((cuda, replaced))
    multiprocessing.spawn.get_preparation_data = _preparation_with_calls
    multiprocessing.set_forkserver_preload([])  # the server would import the main module too soon
    return served
