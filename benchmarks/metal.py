"""Counts what the Metal path asks of a GPU and of the host. It runs on Linux, with clang 19.

These are counts and ratios of CPU times. None is a timing of an Apple GPU.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_lattice
from mlx_lattice import io, kernels, nn, training
from mlx_lattice.kernels.backends import plans
from mlx_lattice.models import MinkUNet, PointTransformerV3
from mlx_lattice.training.loop.fit import cache_limit
from mlx_lattice.training.loop.step import Step
from mlx_lattice.training.segmentation.objective import build_step

from . import cases
from .buffers import BufferCache
from .cases import Scan
from .dispatches import count_dispatches
from .programs import measure, on_metal
from .timing import ROOT, interleave, timer
from emulator import REAL_KERNEL

_OTHERS_VOXELS = 20_000


class _Traced(Exception):
    pass


def _while_tracing[T](work: Callable[[], T]) -> T:
    """Without a GPU, MLX builds a custom kernel's node only inside an export."""
    results = []

    def traced(_: mx.array) -> None:
        results.append(work())
        raise _Traced

    with suppress(_Traced):
        mx.export_function(lambda _record: None, traced, mx.array(0.0))
    return results[0]


class Training:
    """The model, optimizer and batches of ``mlx-lattice train``, on seven input channels."""

    def __init__(self, scan: Scan, folder: Path) -> None:
        # Labels and sensor values do not change the work, so any scan can stand in.
        rng, count = np.random.default_rng(0), len(scan.xyz)
        fields = {name: rng.random(count) for name in "abcdefg"}
        cloud = io.PointCloud(scan.xyz, {**fields, "label": rng.integers(0, 6, count)})
        io.write_points(path := folder / "scan.npz", cloud)
        self.settings = training.Settings((str(path),))
        self.dataset = training.ScanDataset(path, features=(*fields,), voxel_size=scan.voxel_size)
        self.model: MinkUNet = training.Run(folder, self.settings, self.dataset.schema).new_model()
        self.optimizer = training.FusedAdamW(1e-3, weight_decay=0.05, bias_correction=True)
        self.weights = mx.array(training.class_weights(self.dataset.class_counts))
        self.run(self.batch())  # so that nothing is left to initialize

    def batch(self, step: int = 0, *, prepared: bool = False) -> training.Batch:
        radius, schema = self.dataset.radius_for(self.settings.crop_voxels), self.dataset.schema
        first = step * self.settings.crops
        generators = [np.random.default_rng(first + crop) for crop in range(self.settings.crops)]
        samples = [training.Augmentation()(self.dataset.sample(g, radius), g) for g in generators]
        batch = training.collate(samples, schema.voxel_size, len(schema.classes))
        if prepared:
            self.model.prepare(batch.x)
        return batch

    def build(self, batch: training.Batch) -> Step:
        return build_step(self.model, self.optimizer, batch, self.weights)

    def run(self, batch: training.Batch) -> float:
        """A whole step, and its seconds."""
        start = time.perf_counter()
        step = self.build(batch).start()
        step.finish()
        mx.eval(step.changed)
        return time.perf_counter() - start


def launched_by_a_step(job: Training) -> dict[str, Any]:
    """The useful share is of the forward passes and input gradients."""
    batch = job.batch(prepared=True)
    figures = measure(lambda: job.build(batch).earlier.restore(), most_matrix_ops=None)
    return figures | {"step_rows": batch.x.capacity}


def _with_gradients(model: Any, x: mlx_lattice.SparseTensor) -> None:
    def loss(feats: mx.array, parameters: Any) -> Any:
        model.update(parameters)
        return model(x.replace(feats=feats)).feats.sum()

    mx.grad(loss, (0, 1))(x.feats, model.trainable_parameters())


def launched_by_others(scan: Scan) -> dict[str, Any]:
    """Of a forward and a backward pass on the voxels nearest the scan's middle."""
    distances = np.square(scan.coords - np.median(scan.coords, axis=0)).sum(axis=1)
    coords, figures = scan.coords[np.sort(np.argsort(distances)[:_OTHERS_VOXELS])], {}
    for name, model, channels in (
        ("point_transformer", PointTransformerV3(4), 4),
        ("wide_block", nn.ResidualBlock(512, 512), 512),
    ):
        x = mlx_lattice.SparseTensor(coords, mx.zeros((len(coords), channels)))
        figures[name] = measure(partial(_with_gradients, model, x))
    return figures


def new_buffers(job: Training, steps: int = 60) -> dict[str, float]:
    """The outputs of our launches that MLX's cache cannot serve, in the later half of the steps."""
    sizes: list[int] = []

    def recording(*_: Any, **__: Any) -> Callable[..., list[mx.array]]:
        def launch(output_shapes: Any, output_dtypes: Any, **_: Any) -> list[mx.array]:
            outputs = list(map(mx.zeros, output_shapes, output_dtypes))
            sizes.extend(output.nbytes for output in outputs)
            return outputs

        return launch

    cache, new, largest = BufferCache(), [], 0
    with on_metal(recording):
        for step in range(steps):
            job.build(job.batch(step)).earlier.restore()
            largest = max(largest, sum(sizes))
            new.append(cache.serve(sizes, cache_limit(largest)))
            sizes.clear()
    return {"new_buffer_mb": np.mean(new[steps // 2 :]) / 1e6, "step_buffer_mb": largest / 1e6}


def traced_step[T](job: Training, look: Callable[[Step, float], T]) -> T:
    """Build the graph that a Mac would, and give ``look`` the step and the seconds that it took."""

    def build() -> tuple[Step, float]:
        start = time.thread_time()
        return job.build(batch), time.thread_time() - start

    with on_metal(REAL_KERNEL):
        batch = job.batch(prepared=True)
        _while_tracing(build)[0].earlier.restore()  # this one also reads each source
        step, seconds = _while_tracing(build)
    step.earlier.restore()
    return look(step, seconds)


def dispatches(job: Training) -> dict[str, Any]:
    counts = traced_step(job, lambda step, _: count_dispatches((step.loss, step.changed)))
    return {"dispatches_per_step": counts.total(), "dispatches": dict(counts.most_common())}


def _loading_seconds(job: Training) -> float:
    with mlx_lattice.use_backend("metal"):
        start = time.thread_time()
        job.batch(prepared=True)
        return time.thread_time() - start


def host_time(job: Training, rounds: int) -> dict[str, float]:
    """The host's part of a step on Metal: the loader's crops, tables and plans, and the graph."""
    threads = mlx_lattice.backend_info()["threads"]
    mlx_lattice.set_num_threads(1)
    try:
        times = interleave(
            {
                "graph": lambda: traced_step(job, lambda _, seconds: seconds),
                "loader": partial(_loading_seconds, job),
                "native": timer(lambda: job.run(job.batch())),
            },
            rounds,
        )
    finally:
        mlx_lattice.set_num_threads(threads)
    host = times["graph"] + times["loader"]
    return {
        "host_over_native": host / times["native"],
        "loader_share_of_host": times["loader"] / host,
    }


def plan_time(scan: Scan, rounds: int) -> dict[str, float]:
    feats = scan.tensor(1).feats
    built = cases.neighbour_table(scan.tensor(1))
    times = interleave(
        {
            "table": timer(
                lambda: cases.neighbour_table(mlx_lattice.SparseTensor(scan.coords, feats))
            ),
            "plan": timer(
                lambda: plans.for_convolution(
                    kernels.Table.trusted(built.neighbours, built.sources, True)
                )
            ),
        },
        rounds,
    )
    return {"plan_over_table": times["plan"] / times["table"]}


def counted(scan: Scan) -> dict[str, Any]:
    """The figures of a training step that depend on no clock."""
    with tempfile.TemporaryDirectory() as folder:
        job = Training(scan, Path(folder))
        return dispatches(job) | launched_by_a_step(job) | new_buffers(job)


def timed(scan: Scan, rounds: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        return host_time(Training(scan, Path(folder)), rounds) | plan_time(scan, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", metavar="FILE[@VOXEL_SIZE]", help="default: generated")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, default=ROOT / "build/bench-metal.json")
    arguments = parser.parse_args()
    scan = Scan.read(arguments.scan) if arguments.scan else Scan.generated()
    print(f"{scan.name}: {len(scan.coords):,} voxels of {scan.voxel_size}. No GPU is timed.")
    record, others = timed(scan, arguments.rounds) | counted(scan), launched_by_others(scan)
    for name, figures in {"a step of train": record, **others}.items():
        print(name)
        for key, value in figures.items():
            if not isinstance(value, dict):
                print(f"  {key}: {value:.3f}")
    longest = max(figures["largest_launch_gflop"] for figures in (record, *others.values()))
    record |= others | {"largest_launch_gflop": longest}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
