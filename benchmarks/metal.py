"""Counts what the Metal path asks of a GPU and of the host. It runs on Linux, with clang 19.

These are counts and ratios of CPU times. None is a timing of an Apple GPU.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import numpy as np

import mlx_lattice
from mlx_lattice import io, kernels, training
from mlx_lattice.kernels.backends import plans
from mlx_lattice.kernels.backends.metal import checked, launch
from mlx_lattice.models import MinkUNet
from mlx_lattice.training.loop.step import Step
from mlx_lattice.training.segmentation.objective import build_step

from . import cases
from .cases import Scan
from .dispatches import count_dispatches
from .timing import ROOT, check_agreement, interleave, timer
from emulator import REAL_KERNEL, Emulator, default_toolchain
from emulator.steel import steel_linear

_MATRIX_OP = 8**3  # multiply-adds


@contextmanager
def _launching(metal_kernel: Any) -> Iterator[None]:
    """Metal with this for ``mx.fast.metal_kernel``, and no first-use check to add to the counts."""
    launch.compiled.cache_clear()
    try:
        with (
            patch.object(mx.fast, "metal_kernel", metal_kernel),
            patch.object(checked, "compare", lambda variant: None),
            patch.object(checked, "_passed", set()),
            mlx_lattice.use_backend("metal"),
        ):
            yield
    finally:
        launch.compiled.cache_clear()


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
        self.run(self.batch())  # so that nothing is left to initialise

    def batch(self, *, prepared: bool = False) -> training.Batch:
        radius, schema = self.dataset.radius_for(self.settings.crop_voxels), self.dataset.schema
        generators = [np.random.default_rng(crop) for crop in range(self.settings.crops)]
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


def _multiply_adds(call: kernels.Call) -> int:
    x, other, table, groups = call.operands[:4]
    per_pair = (
        x.shape[1] * other.shape[1] // groups if other.ndim == 2 else other.size // table.taps
    )
    return int(table.pair_count() * per_pair)


def emulated_step(job: Training) -> dict[str, Any]:
    """Run a step in the emulator. The useful share is of the forward passes and input gradients."""
    emulator, useful = Emulator(default_toolchain(), count=True), Counter[str]()

    def watch(call: kernels.Call) -> None:
        if call.variant.name != "matmul":
            useful[call.variant.kernel] += _multiply_adds(call)

    with _launching(emulator), kernels.watching(watch):
        job.run(batch := job.batch())
    counted: dict[str, Counter[str]] = {}
    for name, counts in emulator.counts:
        name = name.removeprefix("lattice_").rstrip("_0123456789")
        counted.setdefault(name, Counter()).update(counts, launches=1)
    issued = {
        kernel: _MATRIX_OP * sum(c["matrix_ops"] for n, c in counted.items() if n.startswith(start))
        for kernel, start in (("gather_gemm", "gemm_"), ("gather_outer", "outer_"))
    }
    return {
        "useful_share": useful["gather_gemm"] / issued["gather_gemm"],
        "useful_share_with_weight_gradients": useful.total() / sum(issued.values()),
        "step_rows": batch.x.capacity,
        "step_counters": counted,
    }


def traced_step[T](job: Training, look: Callable[[Step, float], T]) -> T:
    """Build the graph that a Mac would, and give ``look`` the step and the seconds that it took."""

    def build() -> tuple[Step, float]:
        start = time.thread_time()
        return job.build(batch), time.thread_time() - start

    with _launching(REAL_KERNEL):
        batch = job.batch(prepared=True)
        _while_tracing(build)[0].earlier.restore()  # this one also reads each source
        step, seconds = _while_tracing(build)
    step.earlier.restore()
    return look(step, seconds)


def dispatches(job: Training) -> dict[str, Any]:
    counts = traced_step(job, lambda step, _: count_dispatches((step.loss, step.changed)))
    return {"dispatches_per_step": counts.total(), "dispatches": dict(counts.most_common())}


def host_time(job: Training, rounds: int) -> dict[str, float]:
    """The main thread's share of a step in ``train``, whose prefetch thread builds the tables."""
    threads = mlx_lattice.backend_info()["threads"]
    mlx_lattice.set_num_threads(1)
    try:
        times = interleave(
            {
                "host": lambda: traced_step(job, lambda _, seconds: seconds),
                "native": lambda: job.run(job.batch()),
            },
            rounds,
        )
    finally:
        mlx_lattice.set_num_threads(threads)
    return {"host_over_native": times["host"] / times["native"]}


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


def _per_multiply_add(counts: Counter[str]) -> dict[str, float]:
    work = _MATRIX_OP * counts["matrix_ops"]
    return {
        "device_bytes": (counts["device_bytes_read"] + counts["device_bytes_written"]) / work,
        "threadgroup_bytes": (
            counts["threadgroup_bytes_read"] + counts["threadgroup_bytes_written"]
        )
        / work,
        "cache_lines_per_load": counts["cache_lines"] / counts["simdgroup_loads"],
        "matrix_ops_per_barrier": counts["matrix_ops"] / counts["barriers"],
    }


def against_steel(rows: int = 4096, channels: int = 128) -> dict[str, Any]:
    """The default convolution and its input gradient, on a table in which every row has its tap."""
    table = kernels.Table.trusted(kernels.int32(np.arange(rows)[None]), rows)
    found: dict[str, dict[str, dict[str, float]]] = {}
    for name in ("float32", "float16"):
        x = mx.array(cases.normal(rows, channels)).astype(getattr(mx, name))
        weight = mx.array(cases.normal(channels, 1, channels, scale=0.1)).astype(x.dtype)
        theirs, counts = steel_linear(x, weight[:, 0])
        emulator = Emulator(default_toolchain(), count=True)
        with _launching(emulator):
            (ours,), _ = mx.vjp(partial(kernels.gather_gemm, table=table), [x, weight], [x])
        check_agreement("the dense product", ours, theirs, 2e-3)
        roles = "forward", "input gradient", "weight gradient"
        counted = {"steel": counts} | {role: c for role, (_, c) in zip(roles, emulator.counts)}
        found[name] = {role: _per_multiply_add(c) for role, c in counted.items()}
    worst = {
        f"{key}_over_steel": max(
            by[role][key] / by["steel"][key] for by in found.values() for role in roles[:2]
        )
        for key in ("device_bytes", "threadgroup_bytes")
    }
    return worst | {"dense_problem": found}


def counted(scan: Scan) -> dict[str, Any]:
    """The figures of a training step that depend on no clock."""
    with tempfile.TemporaryDirectory() as folder:
        job = Training(scan, Path(folder))
        return dispatches(job) | emulated_step(job)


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
    record = timed(scan, arguments.rounds) | counted(scan) | against_steel()
    for key, value in record.items():
        if not isinstance(value, dict):
            print(f"  {key}: {round(value, 3)}")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
