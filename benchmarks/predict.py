"""Times ``predict`` on copies of a scan side by side: its stages, its memory and its growth."""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from mlx_lattice import training
from mlx_lattice.defaults import VIEWS
from mlx_lattice.io import PointCloud, read_points, write_points


def repeated(cloud: PointCloud, size: int) -> PointCloud:
    """Copies of a scan side by side in a square, cut to ``size`` points."""
    copy, rows = np.divmod(np.arange(size), len(cloud))
    side, copies = math.ceil(math.sqrt(copy[-1] + 1)), cloud.select(rows)
    copies.xyz[:, :2] += np.stack(np.divmod(copy, side), axis=1) * np.ptp(cloud.xyz[:, :2], axis=0)
    return copies


def stages(model: str, scan: Path) -> None:
    """The seconds for which each stage is busy. Stages that share cores slow each other."""
    for views in (1, VIEWS):
        labeller, start = training.Labeller.open(model, views=views), time.perf_counter()
        done = training.label_files(labeller, scan, scan.with_stem("out"), overwrite=True)
        seconds = time.perf_counter() - start
        waiting = done.seconds.pop("waiting")
        print(f"{done.points:,} points, {views} view(s): {seconds:.1f} s")
        print(*(f"  {name}: {busy:.2f} s" for name, busy in done.seconds.items()), sep="\n")
        print(f"  the network waits for {waiting / seconds:.0%} of the time", flush=True)


def _command(*arguments: object) -> tuple[float, int]:
    """The seconds and the peak resident bytes of an ``mlx-lattice`` command, on Linux."""
    command = [sys.executable, "-P", "-m", "mlx_lattice.cli", *map(str, arguments)]
    start, child, peak = time.perf_counter(), subprocess.Popen(command), 0
    while child.poll() is None:  # getrusage would also count this process, before the exec
        lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
        peak = max([peak, *(1024 * int(s.split()[1]) for s in lines if s.startswith("VmHWM"))])
        time.sleep(0.05)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return time.perf_counter() - start, peak


def growth(model: str, cloud: PointCloud, folder: Path) -> None:
    """Ten and forty million points, and tiles against all at once."""
    times = []
    for size in (10**7, 4 * 10**7):
        write_points(folder / f"{size}.laz", repeated(cloud, size))
    for i, size in enumerate((10**7, 4 * 10**7, 10**7)):  # the machine's speed drifts
        scan, out = folder / f"{size}.laz", folder / f"{i}.laz"
        seconds, peak = _command("predict", model, scan, "-o", out, "--views", 1)
        times.append(seconds)
        print(f"{size:,} points: {seconds:.1f} s, peak {peak / 1e9:.2f} GB", flush=True)
    print(f"{times.pop(1) / np.mean(times):.2f}x the time for four times the points")
    opened, some = training.Labeller.open(model), repeated(cloud, 10**6)
    whole, tiles = (
        training.predict(opened.model, opened.schema, some, memory=m) for m in (16, 0.3)
    )
    print(f"tiles agree with the untiled result on {(whole == tiles).mean():.4%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", help="an airborne scan; default: a generated scene")
    parser.add_argument("--model", default="builtin:airborne", help="a run or a bundle")
    parser.add_argument("--large", action="store_true", help="also 10 and 40 million points")
    arguments = parser.parse_args()
    cloud = read_points(arguments.scan) if arguments.scan else training.synthetic_town(128)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_points(folder / "nine.laz", repeated(cloud, 9 * len(cloud)))
        stages(arguments.model, folder / "nine.laz")
        if arguments.large:
            growth(arguments.model, cloud, folder)


if __name__ == "__main__":
    main()
