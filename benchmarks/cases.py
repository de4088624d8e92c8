"""The work that the convolution benchmark times, and the NumPy and SciPy versions of some of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn, optimizers
from mlx.utils import tree_flatten

from mlx_lattice import SparseTensor, ops, quantize_weight
from mlx_lattice.extend import KernelSpec, link_down
from mlx_lattice.io import read_points
from mlx_lattice.kernels import Array, Table
from mlx_lattice.models import MinkUNet
from mlx_lattice.ops.spacing import point_spacing, voxel_size_for
from mlx_lattice.training import synthetic_town

type Work = Callable[[], Any]


def evaluated(function: Work) -> Work:
    def work() -> Any:
        result = function()
        mx.eval(result)
        return result

    return work


def normal(*shape: int, scale: float = 1.0) -> Array:
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32) * np.float32(scale)


def neighbour_table(x: SparseTensor) -> Table:
    """What a 3x3x3 submanifold convolution builds first."""
    return link_down(x.coordinates, KernelSpec()).table


@dataclass(frozen=True)
class Scan:
    name: str
    xyz: Array
    voxel_size: float
    source: str = ""

    @classmethod
    def named(cls, source: str) -> "Scan":
        return cls.read(source) if source else cls.generated()

    @classmethod
    def read(cls, argument: str) -> "Scan":
        """From ``FILE`` or ``FILE@VOXEL_SIZE``."""
        path, _, size = argument.rpartition("@") if "@" in argument else (argument, "", "")
        cloud = read_points(path)
        xyz = cloud.xyz[cloud.finite]
        return cls(
            Path(path).stem,
            xyz,
            float(size) if size else voxel_size_for(point_spacing(xyz))[0],
            argument,
        )

    @classmethod
    def generated(cls) -> "Scan":
        return cls("synthetic", synthetic_town(128).xyz, 0.5)

    @classmethod
    def cube(cls, rows: int) -> "Scan":
        """Cells that fill about 30% of a cube, at random, as a deep level's do."""
        side = round((rows / 0.3) ** (1 / 3))
        cells = np.random.default_rng(0).choice(side**3, rows, replace=False)
        return cls("cube", np.column_stack(np.unravel_index(cells, (side,) * 3)) + 0.5, 1.0)

    @cached_property
    def coords(self) -> Array:
        """The voxels in file order, moved to where spconv needs them: from 0 up."""
        cells = np.array(ops.sparse_quantize(self.xyz, self.voxel_size).coords)
        moved: Array = cells - cells.min(axis=0)
        return moved

    def tensor(self, channels: int) -> SparseTensor:
        return SparseTensor(self.coords, normal(len(self.coords), channels))


def convolution(scan: Scan, channels: int, case: str) -> tuple[Work, dict[str, Any]]:
    """Our side of a case, and the arrays from which the peer builds its own."""
    x, weight = scan.tensor(channels), mx.array(normal(channels, 3, 3, 3, channels, scale=0.05))
    shared = {"coords": scan.coords, "feats": x.feats, "weight": weight}
    if case == "relation":
        return lambda: neighbour_table(SparseTensor(scan.coords, x.feats)), shared

    def forward(feats: mx.array, weight: mx.array) -> mx.array:
        return ops.subm_conv3d(x.replace(feats=feats), weight).feats

    if case == "forward":
        return evaluated(lambda: forward(x.feats, weight)), shared
    return evaluated(lambda: mx.vjp(forward, [x.feats, weight], [x.feats])), shared


def network(scan: Scan, case: str) -> tuple[Work, dict[str, Any]]:
    """``case`` is ``step``, ``unet``, or ``small`` for the 500 voxels around the middle one."""
    mx.random.seed(0)
    model, optimizer, coords = MinkUNet(4, 20), optimizers.SGD(1e-3), scan.coords
    if case == "small":
        distances = np.abs(coords - coords[len(coords) // 2]).max(axis=1)
        coords = coords[np.sort(np.argsort(distances, kind="stable")[:500])]
    feats = mx.array(normal(len(coords), 4))
    labels = np.arange(len(feats)) % 20
    shared = {
        "coords": coords,
        "feats": feats,
        "labels": labels,
        **dict(tree_flatten(model.parameters())),  # type: ignore[no-untyped-call]
    }
    model.train(case == "step")

    def forward() -> mx.array:
        return model(SparseTensor(coords, feats)).feats

    def step() -> mx.array:
        loss, grads = nn.value_and_grad(
            model, lambda: ops.cross_entropy(forward(), mx.array(labels)).mean()
        )()
        optimizer.update(model, grads)
        mx.eval(loss, model.parameters())  # type: ignore[no-untyped-call]
        return mx.array(loss)

    return evaluated(step if case == "step" else forward), shared


def precisions(scan: Scan, channels: int) -> dict[str, Work]:
    x, weight = scan.tensor(channels), mx.array(normal(channels, 3, 3, 3, channels, scale=0.05))

    def forward(x: SparseTensor, weight: Any) -> Work:
        return evaluated(lambda: ops.subm_conv3d(x, weight).feats)

    types = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}
    dense = {name: forward(x.astype(dtype), weight.astype(dtype)) for name, dtype in types.items()}
    return dense | {f"int{bits}": forward(x, quantize_weight(weight, bits=bits)) for bits in (8, 4)}


def _keys(cells: Array) -> Array:
    wide = cells.astype(np.int64)
    wide -= wide[0] - 2**20
    keys: Array = wide[:, 0] << 42 | wide[:, 1] << 21 | wide[:, 2]
    return keys


def _in_key_order(x: SparseTensor) -> Array:
    ordered: Array = np.asarray(x.feats)[np.argsort(_keys(np.asarray(x.coords)[:, 1:]))]
    return ordered


def voxelize(scan: Scan) -> tuple[Work, Work, Array]:
    """Ours, NumPy's, and our result in NumPy's order."""
    feats = normal(len(scan.xyz), 4)
    on_device = mx.array(feats)

    def ours() -> SparseTensor:
        x = ops.voxelize(scan.xyz, on_device, scan.voxel_size)
        mx.eval(x.feats)
        return x

    def with_numpy() -> Array:
        keys = _keys(np.floor(scan.xyz / scan.voxel_size))
        _, rows, counts = np.unique(keys, return_inverse=True, return_counts=True)
        return np.stack(
            [np.bincount(rows, column) / counts for column in feats.T], axis=1, dtype=np.float32
        )

    return ours, with_numpy, _in_key_order(ours())


def outer_join(scan: Scan) -> tuple[Work, Work, Array]:
    """The scan plus itself moved by one voxel, from raw coordinates."""
    sides = (scan.coords, scan.coords + np.array([0, 1, 0, 0], np.int32))
    feats = normal(len(scan.coords), 32)
    on_device = mx.array(feats)

    def ours() -> SparseTensor:
        y = SparseTensor(sides[0], on_device) + SparseTensor(sides[1], on_device)
        mx.eval(y.feats)
        return y

    def with_numpy() -> Array:
        keys, rows = np.unique(_keys(np.concatenate(sides)[:, 1:]), return_inverse=True)
        total = np.zeros((len(keys), 32), np.float32)
        total[rows[: len(feats)]] = feats
        total[rows[len(feats) :]] += feats
        return total

    return ours, with_numpy, _in_key_order(ours())


def nearest(scan: Scan) -> tuple[Work, Work, Array]:
    """The squared distances to 16 neighbours."""
    from scipy.spatial import cKDTree

    def ours() -> mx.array:
        return ops.build_knn_relation(scan.coords, k=16).distances

    def with_scipy() -> Any:
        xyz = scan.coords[:, 1:].astype(np.float64)
        return cKDTree(xyz).query(xyz, 16, workers=-1)[0].ravel() ** 2

    return ours, with_scipy, np.asarray(ours())
