"""Feeds damaged files to the readers. It runs in a process of its own, under caps."""

import contextlib
import random
import re
import signal
import sys
import warnings
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_lattice import artifact, interop, training
from mlx_lattice.io import Description, Frame, PointCloud, read_points, write_points
from mlx_lattice.storage.records import encode_tensors

from . import graphs, peak_resident, torch_files

NUMBERS = [b"0", b"-1", b"99999999999", b"4294967295", b"1e999", b"nan", b"", b"3"]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(max(1, min(len(data), rng.choice([400, 10**6]))))
        words = list(
            re.finditer(rb"\d+" if rng.random() < 0.5 else rb"[%\w.]+", bytes(data[:6000]))
        )
        match rng.randrange(6):
            case 0:
                data[at : at + 1] = rng.randbytes(1)
            case 1:
                data[at : at + 4] = rng.choice([b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4)])
            case 2:
                del data[at : at + rng.choice([1, 30, 10**6])]
            case 3:
                data[at:at] = data[rng.randrange(at + 1) :][:40]
            case _ if words:
                word = rng.choice(words)
                data[word.start() : word.end()] = rng.choice(
                    [rng.choice(NUMBERS), rng.choice(words)[0]]
                )
    return bytes(data)


def companions(folder):
    """Pairs of a file that a data set keeps beside its points, and what reads the whole scan."""
    table, labels = np.random.default_rng(0).random((9, 7)), np.arange(9, dtype="u4")
    for name in ("room/Annotations", "scene"):
        (folder / name).mkdir(parents=True)
    np.savetxt(folder / "room/Annotations/wall_1.txt", table[:, :6], "%.3f")
    np.save(folder / "scene/coord.npy", table[:, :3])
    np.save(folder / "scene/segment.npy", labels)
    np.savetxt(folder / "street.txt", table, "%.3f")
    np.savetxt(folder / "street.labels", labels, "%d")
    table[:, :4].astype("f4").tofile(folder / "sweep.bin")
    labels.tofile(folder / "sweep.label")
    write_points(folder / "a_vh_clean_2.ply", PointCloud(table[:, :3]))
    write_points(folder / "a_vh_clean_2.labels.ply", PointCloud(table[:, :3], {"label": labels}))
    for file, scan in {
        "room/Annotations/wall_1.txt": "room",
        "scene/segment.npy": "scene",
        "street.labels": "street.txt",
        "sweep.label": "sweep.bin",
        "a_vh_clean_2.labels.ply": "a_vh_clean_2.ply",
    }.items():
        assert len(read_points(folder / scan)["label"]) == 9
        yield folder / file, lambda _, scan=scan: read_points(folder / scan)


def targets(folder):
    """Pairs of a valid file and what reads it."""
    cloud = training.synthetic_town(3, 3)
    for suffix in (".las", ".laz", ".ply", ".pcd", ".npy", ".npz", ".csv", ".pts", ".bin"):
        write_points(folder / f"a{suffix}", cloud if suffix != ".bin" else PointCloud(cloud.xyz))
    for suffix in (".e57", ".ptx"):
        write_points(folder / f"a{suffix}", PointCloud(cloud.xyz))
    told = Description(Frame.of(2263))
    for suffix in (".parquet", ".feather", ".h5"):
        write_points(folder / f"a{suffix}", PointCloud(cloud.xyz, cloud.fields, description=told))
    (folder / "a.obj").write_text("v 1 2 3\nv 4 5 6\nf 1 2 1\n")
    (folder / "a.splat").write_bytes(bytes(64))
    (folder / "points3D.bin").write_bytes(b"\2" + bytes(7 + 2 * 51))
    (folder / "c.ply").write_bytes(
        b"ply\nformat binary_big_endian 1.0\nelement vertex 2\nproperty list short int v\n"
        b"property char x\nproperty char y\nproperty char z\nend_header\n" + b"\0\1abcdxyz" * 2
    )
    (folder / "b.csv").write_text('"x";y;z;n\nm;m;m;\n1,5;2;3;"a\nb"\n4;NA;6;7\n')
    (folder / "b.ply").write_text(
        "ply\nformat ascii 1.0\nelement face 1\nproperty list uchar int v\nelement vertex 1\n"
        "property float x\nproperty float y\nproperty short z\nend_header\n1 0\n1 2 3\n"
    )
    (folder / "b.pcd").write_text(
        "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nPOINTS 1\nDATA ascii\n1 2 3\n"
    )
    yield from ((path, read_points) for path in sorted(folder.iterdir()))
    yield from companions(folder / "sets")
    weights = {
        "a.weight": torch_files.tensor(np.ones((3, 2), "f4")),
        "b": torch_files.tensor([1.0]),
    }
    for legacy in (False, True):
        (folder / f"{legacy}.pt").write_bytes(
            torch_files.saved({"epoch": 1, "model": weights}, legacy)
        )
        yield folder / f"{legacy}.pt", interop.read_checkpoint
    (folder / "a.safetensors").write_bytes(encode_tensors({"a": mx.ones((3, 2))}))
    yield folder / "a.safetensors", interop.read_checkpoint
    text = graphs.graph(
        graphs.op("conv3d", "x conv3d bias", f"{graphs.window()}, {graphs.ACCUMULATION}")
    )
    artifact.save_lattice_artifact(
        folder / "bundle", text, graphs.weights(np.random.default_rng(0))
    )

    def load_and_run(path):
        program = artifact.load_lattice_program(path.parent, "lattice")
        program(
            np.eye(2, 4, dtype=int), np.ones((2, 2)), [2], np.ones((2, 3)), [0, 0]
        ).feats.tolist()

    yield from ((path, load_and_run) for path in sorted((folder / "bundle").iterdir()))


def main(folder, rounds):
    warnings.simplefilter("ignore")
    tried = 0
    for path, read in targets(Path(folder)):
        valid = path.read_bytes()
        for seed in range(rounds):
            print(path.name, seed, file=sys.stderr, flush=True)  # the last one names a failure
            path.write_bytes(mutated(valid, random.Random(seed)))
            signal.alarm(20)
            with contextlib.suppress(ValueError):
                read(path)
            assert peak_resident() < 2**30
            tried += 1
        path.write_bytes(valid)
    print(tried)
