"""``bench`` and ``tune``."""

import argparse
import platform
from importlib.metadata import version
from itertools import product

import mlx.core as mx
from tqdm import tqdm

from ..core.types import integer
from ..defaults import DTYPES, SETTINGS
from ..io import read_points
from ..kernels import Array, backend_info, tuning
from ..models import MinkUNet
from .options import reading_options

# Those of `train` and of `MinkUNet`, by default.
_WIDTHS = SETTINGS["widths"], (32, 32, 64, 128)


def _voxels(arguments: argparse.Namespace, counts: tuple[int, ...]) -> list[Array]:
    from ..measure.workloads import generated_voxels, nearest_voxels
    from ..ops.spacing import point_spacing, voxel_size_for

    counts = tuple(integer(count, "--voxels", 1, 10**7) for count in counts)
    if arguments.scan is None:
        if arguments.voxel_size is not None:
            raise ValueError("--voxel-size needs a scan")
        return list(map(generated_voxels, counts))
    cloud = read_points(arguments.scan, **reading_options(arguments))
    xyz = cloud.xyz[cloud.finite]
    if not len(xyz):
        raise ValueError(f"{arguments.scan} has no finite point")
    size = arguments.voxel_size
    size = voxel_size_for(point_spacing(xyz)) if size is None else size
    return [nearest_voxels(xyz, size, count) for count in counts]


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")


def bench_command(arguments: argparse.Namespace) -> None:
    from ..measure import bench, timing

    backends, stopwatch = bench.available_backends(), timing.Stopwatch(sample=0.3)
    default = 50_000 if mx.is_available(mx.Device(mx.gpu)) else 10_000
    (coords,) = _voxels(arguments, (default if arguments.voxels is None else arguments.voxels,))
    rows = {"work": [f"{name} ({device.type.name})" for name, device in backends.items()]}
    cells = (t for pair in backends.items() for t in bench.bench(coords, *pair, stopwatch))
    for work, seconds, flops in tqdm(cells, "timing", leave=False, disable=None):
        rate = f", {flops / seconds / 1e9:,.1f} GFLOP/s" if flops else ""
        rows.setdefault(work, []).append(f"{1e3 * seconds:,.2f} ms{rate}")
    info = backend_info()
    gpu = f"{tuning.device()['gpu']}, {'' if tuning.winners() else 'not '}tuned; "
    print(
        f"mlx-lattice {info['version']}, MLX {version('mlx')}, {platform.platform()}; "
        f"{gpu if 'metal' in backends else ''}{info['threads']} CPU threads "
        f"({info['instruction_set']}); {len(coords):,} voxels\n"
    )
    _print_table([[work, *columns] for work, columns in rows.items()])
    for kernel, cause in info["fallbacks"].items():
        print(f"\nThe Metal kernel {kernel} fell back {cause}")


def tune_command(arguments: argparse.Namespace) -> None:
    from ..measure import timing, tune, workloads

    if not mx.metal.is_available() and backend_info()["backend"] != "metal":
        raise ValueError("tune times the Metal kernels, and this machine has no Apple GPU")
    models = [MinkUNet(7, 8, w) for w in ([arguments.widths] if arguments.widths else _WIDTHS)]
    work = (
        (model, workloads.random_tensor(coords, 7, getattr(mx, dtype)))
        for coords, model, dtype in product(
            _voxels(arguments, arguments.voxels), models, arguments.dtype or DTYPES
        )
    )
    results = list(
        tqdm(
            tune.tune(work, timing.Stopwatch()),
            "timing",
            unit=" problems",
            leave=False,
            disable=None,
        )
    )
    changed = [
        [problem, default, winner, f"{seconds[default] / seconds[winner]:.2f}x"]
        for problem, default, winner, seconds in results
        if winner != default
    ]
    if changed:
        _print_table([["problem", "default", "fastest", "gain"], *changed])
    print(
        f"{len(changed)} of {len(results)} problems changed their variant; saved in {tuning.path()}"
    )
