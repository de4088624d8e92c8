"""The shape of the surface at each point, which is finer than a voxel can show."""

import numpy as np

from ... import ops
from ...kernels import Array

COLUMNS = 2

_NEIGHBOURS = 10
_BLOCK = 2**15  # points


def _shapes(offsets: Array, floor: float) -> Array:
    """From ``(3, neighbours, points)``. A 3 x 3 matrix has its eigenvalues in closed form."""
    x, y, z = offsets - offsets.mean(axis=1, keepdims=True)
    xx, yy, zz, xy, xz, yz = (
        np.einsum("kn,kn->n", a, b).astype(np.float64) / len(x)
        for a, b in ((x, x), (y, y), (z, z), (x, y), (x, z), (y, z))
    )
    mean = (xx + yy + zz) / 3
    a, b, c = xx - mean, yy - mean, zz - mean
    spread = np.sqrt((a * a + b * b + c * c + 2 * (xy * xy + xz * xz + yz * yz)) / 6) + 1e-30
    determinant = a * (b * c - yz * yz) - xy * (xy * c - yz * xz) + xz * (xy * yz - b * xz)
    angle = np.arccos(np.clip(determinant / (2 * spread**3), -1, 1)) / 3
    least = np.maximum(mean + 2 * spread * np.cos(angle + 2 * np.pi / 3), 0)
    # The adjugate of the matrix less that eigenvalue is a multiple of the normal's outer product.
    a, b, c = xx - least, yy - least, zz - least
    upward, whole = a * b - xy * xy, a * b + a * c + b * c - xy * xy - xz * xz - yz * yz
    level = np.sqrt(np.clip(upward / np.maximum(whole, 1e-30), 0, 1))
    return np.array([np.log(least + floor**2) / 2, level])


def surfaces(xyz: Array, unit: float) -> list[Array]:
    """Of each point's nearest: their log distance in ``unit`` from their plane, and its tilt."""
    found = np.zeros((COLUMNS, len(xyz)), np.float32)
    if len(xyz) >= _NEIGHBOURS:
        rows = np.asarray(ops.nearest_points(xyz, xyz, _NEIGHBOURS).rows)
        for begin in range(0, len(xyz), _BLOCK):
            part = slice(begin, begin + _BLOCK)
            offsets = (xyz.take(rows[part].T, axis=0) - xyz[part]).astype(np.float32) / unit
            found[:, part] = _shapes(np.ascontiguousarray(offsets.transpose(2, 0, 1)), 0.02)
    return list(found)
