"""Time and memory of reading text and converting LAZ, each in a process of its own."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from mlx_lattice import io, training


def measure(code: str) -> tuple[float, float]:
    """The seconds and the peak bytes of a new Python that runs ``code``."""
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-c", f"from mlx_lattice import cli, io; {code}"])
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{code} failed")
    return time.perf_counter() - started, usage.ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def _text(folder: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    table = rng.uniform([7e5, 6e6, 0, 0, 0], [8e5, 7e6, 99, 4096, 9], (rows // 100, 5))
    lines = [f"{x:.3f},{y:.3f},{z:.3f},{i:.0f},{c:.0f}\n" for x, y, z, i, c in table.tolist()]
    gaps = [
        line.rsplit(",", 2)[0] + ",NA,\n" if i % 20 == 0 else line for i, line in enumerate(lines)
    ]
    figures = {}
    for name, block in (("clean", lines), ("missing", gaps)):
        with open(folder / f"{name}.csv", "w") as file:
            file.writelines(["x,y,z,intensity,class\n", *["".join(block)] * 100])
    idle = measure("")
    for name in ("clean", "missing") * 2:
        figures[name] = measure(f"io.read_points({str(folder / name) + '.csv'!r})")
    clean, missing = (figures[name][0] - idle[0] for name in ("clean", "missing"))
    print(f"{rows:,} rows of text: {clean:.1f} s; with missing cells {missing / clean:.2f}x that")
    print(f"  the process peaks at {figures['missing'][1] / rows:.0f} bytes a point")


def _convert(folder: Path, points: int) -> None:
    town = training.synthetic_town(64)
    town.xyz = town.xyz.round(3)
    io.write_chunks(folder / "a.laz", [town] * -(-points // len(town)))
    for source, target in (("a.laz", "b.laz"), ("a.laz", "b.ply"), ("b.ply", "c.laz")):
        paths = [str(folder / name) for name in (source, target)]
        seconds, peak = measure(f"exit(cli.main({['convert', *paths]}))")
        print(f"{points:,} points, {source} to {target}: {seconds:.0f} s in {peak / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--points", type=int, default=50_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _text(Path(folder), arguments.rows)
        _convert(Path(folder), arguments.points)


if __name__ == "__main__":
    main()
