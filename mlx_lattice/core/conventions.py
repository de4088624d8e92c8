"""Settles which reading a call means, where the published package's is one that no one expects."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .types import choice
from .window import CONVENTIONS, KernelSpec

VARIABLE = "MLX_LATTICE_CONVENTION"
SAMPLING_CONVENTIONS = ("lattice", "centred")

_assumed = ContextVar("lattice is assumed", default=False)


@contextmanager
def assuming_lattice() -> Iterator[None]:
    """For an artifact's ops and a stored model's constructor, which mean ``'lattice'``."""
    token = _assumed.set(True)
    try:
        yield
    finally:
        _assumed.reset(token)


def lattice_is_assumed() -> bool:
    value = os.environ.get(VARIABLE)
    if value and value != "lattice":
        raise ValueError(f"{VARIABLE} must be 'lattice' or unset, got {value!r}")
    return bool(value) or _assumed.get()


def _surprise(spec: KernelSpec) -> str | None:
    """What the ``'lattice'`` reading does with this kernel that its caller would not expect."""
    starts = spec.window("lattice").start
    axes = zip(spec.size, spec.stride, spec.padding, spec.dilation, starts)
    for size, stride, padding, dilation, start in axes:
        if size % 2 and padding:
            return "centres the kernel and then shifts the features by the padding"
        if size >= stride and dilation == 1 and start + size < stride:
            return "leaves some rows in no window"
    return None


def window_convention(spec: KernelSpec, convention: str | None) -> str:
    """The convention of a convolution or pooling. None is ``'lattice'``, unless that surprises."""
    if convention is not None:
        return choice(convention, CONVENTIONS, "convention")
    if (surprise := _surprise(spec)) and not lattice_is_assumed():
        raise ValueError(
            f"kernel_size={spec.size} with stride={spec.stride} and padding={spec.padding} needs a "
            "convention. Pass convention='torch' for the window and the rows of PyTorch and "
            f"spconv, or convention='lattice', which {surprise}, as the published mlx-lattice "
            f"does. {VARIABLE}=lattice chooses that for a whole process"
        )
    return "lattice"


def sampling_convention(convention: str | None) -> str:
    """The convention by which points read voxels."""
    if convention is not None:
        return choice(convention, SAMPLING_CONVENTIONS, "convention")
    if not lattice_is_assumed():
        raise ValueError(
            "sampling voxels at points needs a convention. Pass convention='centred' to undo "
            "voxelize, or convention='lattice', which puts each voxel at its lower corner and "
            f"counts a missing one as 0, as the published mlx-lattice does. {VARIABLE}=lattice "
            "chooses that for a whole process"
        )
    return "lattice"
