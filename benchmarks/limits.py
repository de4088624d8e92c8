"""Two promises that are ratios: the hashing of regular coordinates, and the cost of artifacts."""

import argparse
import tempfile
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_lattice import SparseTensor, artifact, training
from mlx_lattice.io import PointCloud, read_points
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", help="an airborne scan; default: a generated scene")
    arguments = parser.parse_args()
    cloud = read_points(arguments.scan) if arguments.scan else training.synthetic_town(128)
    hashing()
    replay(cloud)


if __name__ == "__main__":
    main()
