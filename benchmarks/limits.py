"""Three promises that are ratios: hashing of regular coordinates, artifacts, and large scans."""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_lattice import SparseTensor, artifact, training
from mlx_lattice.io import PointCloud, read_points, write_points
from mlx_lattice.kernels import Array
from mlx_lattice.models import MinkUNet

from .cases import Scan, evaluated, neighbour_table
from .timing import interleave, timer


def hashing() -> None:
    """Building the index and the 3x3x3 table for 2^18 coordinates."""
    rng, rows = np.random.default_rng(0), 2**18
    cube = np.argwhere(np.ones((1, 64, 64, 64))).astype(np.int32)
    clouds = {
        "random": np.unique(rng.integers(0, (1, 2**20, 2**20, 2**20), (rows, 4), np.int32), axis=0),
        "line": np.argwhere(np.ones((1, rows, 1, 1))).astype(np.int32),
        "diagonal": np.arange(rows, dtype=np.int32)[:, None] * np.array([0, 1, 1, 1], np.int32),
        "plane": np.argwhere(np.ones((1, 512, 1, 512))).astype(np.int32),
        "multiples of 2^12": cube << 12,
        "multiples of 2^25": cube << 25,
        "multiples of 2^56": cube.astype(np.int64) << 56,
    }

    def build(coords: Array) -> None:
        neighbour_table(SparseTensor(coords, mx.zeros((len(coords), 1))))

    times = interleave({name: timer(partial(build, coords)) for name, coords in clouds.items()}, 5)
    for name, seconds in times.items():
        print(f"hashing, {name}: {seconds / times['random']:.2f}x the time of random coordinates")


def replay(cloud: PointCloud) -> None:
    """A U-Net as a loaded artifact and as the module, from raw coordinates."""
    x, model = Scan("", cloud.xyz, 0.5).tensor(4), MinkUNet(4, 20)
    model.eval()
    with tempfile.TemporaryDirectory() as folder:
        artifact.export_lattice_artifact(model, x, folder)
        program = artifact.load_lattice_program(folder)
    works = {
        "module": evaluated(lambda: model(SparseTensor(x.coords, x.feats)).feats),
        "artifact": evaluated(lambda: program(x.coords, x.feats, x.active_rows).feats),
    }
    times = interleave({name: timer(work, 0.5) for name, work in works.items()}, 9)
    print(f"artifact: {times['artifact'] / times['module']:.2f}x the module's time")


def _repeated(cloud: PointCloud, size: int) -> PointCloud:
    """Copies of a scan side by side in a square, cut to ``size`` points."""
    copy, rows = np.divmod(np.arange(size), len(cloud))
    side, repeated = math.ceil(math.sqrt(copy[-1] + 1)), cloud.select(rows)
    repeated.xyz[:, :2] += np.stack(np.divmod(copy, side), axis=1) * np.ptp(
        cloud.xyz[:, :2], axis=0
    )
    return repeated


def _command(*arguments: object) -> tuple[float, int]:
    """The seconds and the peak resident bytes of an ``mlx-lattice`` command."""
    command = [sys.executable, "-P", "-m", "mlx_lattice.cli", *map(str, arguments)]
    start, child, peak = time.perf_counter(), subprocess.Popen(command), 0
    while child.poll() is None:  # getrusage would also count this process, before the exec
        lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
        peak = max([peak, *(1024 * int(s.split()[1]) for s in lines if s.startswith("VmHWM"))])
        time.sleep(0.05)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return time.perf_counter() - start, peak


def large_scan(cloud: PointCloud, folder: Path) -> None:
    """``predict`` on ten and on forty million points, and in tiles against all at once."""
    times = []
    with tempfile.TemporaryDirectory() as work:
        for size in (10**7, 4 * 10**7):
            write_points(f"{work}/{size}.laz", _repeated(cloud, size))
        for i, size in enumerate((10**7, 4 * 10**7, 10**7)):  # the machine's speed drifts
            seconds, peak = _command(
                "predict", folder, f"{work}/{size}.laz", "-o", f"{work}/{i}.laz", "--views", "1"
            )
            times.append(seconds)
            print(
                f"predict, {size:,} points: {seconds:.1f} s, peak {peak / 1e9:.2f} GB", flush=True
            )
    print(f"predict: {times.pop(1) / np.mean(times):.2f}x the time for four times the points")
    run, tenth = training.Run.open(folder), _repeated(cloud, 10**6)
    whole, tiles = (training.predict(run.model(), run.schema, tenth, memory=m) for m in (16, 0.15))
    print(f"predict: tiles agree with the untiled result on {(whole == tiles).mean():.4%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", help="an airborne scan; default: a generated scene")
    parser.add_argument("--run", type=Path, help="a run for that scan, to measure predict (Linux)")
    arguments = parser.parse_args()
    cloud = read_points(arguments.scan) if arguments.scan else training.synthetic_town(128)
    hashing()
    replay(cloud)
    if arguments.run:
        large_scan(cloud, arguments.run)


if __name__ == "__main__":
    main()
