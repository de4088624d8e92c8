"""Times mlx-lattice beside spconv, NumPy, SciPy and the processor's peak, in one run."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_lattice
from mlx_lattice import SparseTensor, ops
from mlx_lattice.kernels import geometry, native
from mlx_lattice.kernels.backends import plans
from mlx_lattice.kernels.gemm import gather_outer

from . import cases, points, transformer
from .cases import Scan, Work
from .timing import ROOT, Peer, Row, Timer, check_agreement, geometric_mean, interleave, timer

GROUPS = (
    "forward",
    "backward",
    "wide",
    "relation",
    "unet",
    "step",
    "small",
    "gradient",
    "geometry",
    "precision",
    "scaling",
    "points",
    "attention",
    "rowwise",
    "transformer",
    "metal",
)
_WIDE = (2500, 256), (2500, 512), (400, 384), (1200, 1024)  # rows and channels


def _on(backend: str, work: Work, threads: int | None = None, least: float = 0.1) -> Timer:
    def measure() -> float:
        usual = mlx_lattice.backend_info()["threads"]
        mlx_lattice.set_num_threads(threads or usual)
        try:
            with (
                mlx_lattice.use_backend(backend),
                mx.stream(mx.Device(mx.cpu if backend == "native" else mx.gpu)),
            ):
                return timer(work, least)()
        finally:
            mlx_lattice.set_num_threads(usual)

    return measure


def _serial_share(work: Work) -> float:
    """The share of one thread's time that is spent outside work that eight threads could share."""
    shares = []
    for _ in range(3):
        geometry.start_timing_tasks()
        seconds = _on("native", work, 1, least=1e-9)()
        shares.append(1 - geometry.stop_timing_tasks() / seconds)
    return float(np.median(shares))


def _peak_seconds(flops: int) -> float:
    """The time of so many operations at the measured multiply-add rate of all threads."""
    return flops / float(native.multiply_add_rate())


def _ratios(times: dict[str, float]) -> dict[str, float]:
    rivals = {
        "peak": "of the peak",
        "NumPy": "x NumPy",
        "SciPy": "x SciPy",
    }
    return {
        label: times[rival] / times["ours"] for rival, label in rivals.items() if rival in times
    }


class Bench:
    def __init__(self, peer: Peer | None, rounds: int, scratch: Path) -> None:
        self.peer, self.rounds, self.scratch = peer, rounds, scratch

    def against_spconv(
        self,
        name: str,
        case: str,
        work: Work,
        shared: dict[str, Any],
        flops: int = 0,
    ) -> Row:
        result = work()
        timers = {"ours": _on("native", work), "ours, 1 thread": _on("native", work, 1)}
        if mx.metal.is_available():
            timers |= {backend: _on(backend, work) for backend in ("metal", "portable")}
        if flops:
            timers["peak"] = partial(_peak_seconds, flops)
        if self.peer:
            theirs = self._prepare(case, shared)
            if case == "relation":  # it counts the pairs of the first half of the taps
                result, theirs = np.count_nonzero(result.host()[:13] >= 0, axis=1), theirs[:13]
            check_agreement(name, result[1][1] if case == "backward" else result, theirs)
            timers["spconv"] = partial(self.peer, "time", 1)
        times = interleave(timers, self.rounds)
        ratios = _ratios(times) | {
            "gain from more threads": times["ours, 1 thread"] / times["ours"]
        }
        if "spconv" in times:
            ratios = {
                "x spconv, one thread each": times["spconv"] / times["ours, 1 thread"]
            } | ratios
        if case in ("unet", "step"):
            serial = _serial_share(work)
            ratios |= {
                "serial share": serial,
                "gain at most on eight cores": 1 / (serial + (1 - serial) / 8),
            }
        return name, times, ratios

    def rows(self, scan: Scan, group: str) -> Iterator[Row]:
        table = cases.neighbour_table(scan.tensor(1))
        if group in ("forward", "backward"):
            for channels in (32, 64, 128):
                flops = 2 * table.pair_count() * channels**2 if group == "forward" else 0
                name = f"{'forward' if flops else 'forward and backward'}, {channels} channels"
                yield self.against_spconv(
                    name, group, *cases.convolution(scan, channels, group), flops
                )
        elif group == "wide":
            for (rows, channels), case in product(_WIDE, ("forward", "backward")):
                cube = Scan.cube(rows)
                flops = 2 * cases.neighbour_table(cube.tensor(1)).pair_count() * channels**2
                passes, title = (1, case) if case == "forward" else (3, "forward and backward")
                name, sides = (
                    f"{title}, {rows} rows of {channels}",
                    cases.convolution(cube, channels, case),
                )
                yield self.against_spconv(name, case, *sides, passes * flops)
        elif group == "relation":
            yield self.against_spconv("3x3x3 relation", group, *cases.convolution(scan, 1, group))
        elif group in ("unet", "step"):
            name = "U-Net forward" if group == "unet" else "U-Net training step"
            yield self.against_spconv(name, group, *cases.network(scan, group))
        elif group == "small":
            ours = _on("native", cases.network(scan, group)[0])
            times = interleave({"ours": ours}, self.rounds)
            yield "U-Net forward, 500 voxels", times, _ratios(times)
        elif group == "gradient":
            for channels in (32, 64, 128):
                x = scan.tensor(channels).values
                works = {
                    "forward": cases.convolution(scan, channels, "forward")[0],
                    "gradient": cases.evaluated(partial(gather_outer, x, x + 1, table, 1)),
                }
                times = interleave(
                    {k: _on("native", work) for k, work in works.items()}, self.rounds
                )
                ratios = {"of the forward rate": times["forward"] / times["gradient"]}
                yield f"weight gradient, {channels} channels", times, ratios
        elif group == "geometry":
            for name, rival, make in (
                ("voxelize with mean", "NumPy", cases.voxelize),
                ("outer join with add", "NumPy", cases.outer_join),
                ("16 nearest neighbours", "SciPy", cases.nearest),
            ):
                own, theirs, result = make(scan)
                check_agreement(name, result, theirs())
                timers = {"ours": _on("native", own), rival: timer(theirs)}
                times = interleave(timers, self.rounds)
                yield name, times, _ratios(times)
        elif group == "precision":
            for channels in (32, 64, 128):
                works = cases.precisions(scan, channels)
                for name, work in works.items():
                    tolerance = 0.2 if name == "int4" else 0.02
                    check_agreement(name, work().astype(mx.float32), works["float32"](), tolerance)
                times = interleave(
                    {name: _on("native", work) for name, work in works.items()}, self.rounds
                )
                ratios = {name: times[name] / times["float32"] for name in list(works)[1:]}
                yield f"time over float32's, {channels} channels", times, ratios
        elif group == "scaling":
            yield from self.scaling(scan)
        elif group == "points":
            yield from points.rows(scan, self.rounds)
        elif group == "attention":
            yield from self.attention()
        elif group == "rowwise":
            works = {
                "convolution": cases.convolution(scan, 64, "forward")[0],
                **transformer.rowwise(scan),
            }
            times = interleave(
                {name: _on("native", work) for name, work in works.items()}, self.rounds
            )
            ratios = {name: times[name] / times["convolution"] for name in list(works)[1:]}
            yield "time over a 3x3x3 convolution's, 64 channels", times, ratios
        elif group == "transformer":
            profile = self._apart("benchmarks.transformer", transformer.crop(scan))
            times = profile["seconds"]
            share = (times["Attention"] + times["GatherGemm"]) / times["whole"]
            yield (
                "Point Transformer V3",
                times,
                {"in attention and GEMM": share, "GB": profile["peak"] / 1e9},
            )
        else:
            visits = np.bitwise_count(np.asarray(plans.fragments(table).masks)).sum()
            share = table.pair_count() / float(plans.FRAGMENT * visits)
            yield "Metal launch plan", {}, {"useful share": share}

    def _apart(self, module: str, coords: Any) -> Any:
        """What a module prints for some coordinates, in a process of its own."""
        np.save(path := self.scratch / "coords.npy", coords)
        return json.loads(subprocess.check_output([sys.executable, "-m", module, path], cwd=ROOT))

    def attention(self) -> Iterator[Row]:
        """Thread for thread against PyTorch's fused kernel. The scan plays no part."""
        for case in ("attention", "attention with backward"):
            every = []
            for patch, size in product((128, 1024), (16, 64)):
                work, shared = transformer.attention(patch, size, case != "attention")
                name, result = f"{case}, patches of {patch}, heads of {size}", work()
                timers = {f"ours, {n}": _on("native", work, n) for n in (1, 2)}
                if self.peer:
                    check_agreement(
                        name,
                        result if case == "attention" else result[1][1],
                        self._prepare(case, shared),
                    )
                    timers |= {f"PyTorch, {n}": partial(self.peer, "time", n) for n in (1, 2)}
                times = interleave(timers, self.rounds)
                every.append(
                    {
                        label: times[f"PyTorch, {n}"] / times[f"ours, {n}"]
                        for n, label in ((1, "x PyTorch"), (2, "x PyTorch on two threads each"))
                        if self.peer
                    }
                )
                yield name, times, every[-1]
            yield (
                case,
                {},
                {label: geometric_mean(row[label] for row in every) for label in every[0]},
            )

    def _prepare(self, case: str, shared: dict[str, Any]) -> Any:
        """Have the peer set a case up, and return its result."""
        assert self.peer
        np.savez(path := self.scratch / "case.npz", **shared)
        self.peer("prepare", case, str(path))
        return np.load(path)["result"]

    def scaling(self, scan: Scan) -> Iterator[Row]:
        """Table and convolution at 64 channels, on the scan and on ten copies side by side."""
        step = np.array([0, scan.coords[:, 1].max() + 2, 0, 0], np.int32)
        clouds = {
            "once": scan.coords,
            "tenfold": np.concatenate([scan.coords + i * step for i in range(10)]),
        }
        weight, timers, memory = mx.array(cases.normal(64, 3, 3, 3, 64)), {}, {}

        def convolve(coords: Any, feats: mx.array) -> None:
            mx.eval(ops.subm_conv3d(SparseTensor(coords, feats), weight).feats)

        for name, coords in clouds.items():
            timers[name] = _on(
                "native", partial(convolve, coords, mx.array(cases.normal(len(coords), 64)))
            )
            memory[name] = self._apart("benchmarks.memory", coords)
        times = interleave(timers, self.rounds)
        growth = {
            "x time": times["tenfold"] / times["once"],
            "x memory": memory["tenfold"]["peak"] / memory["once"]["peak"],
        }
        yield "ten times the voxels", times, growth
        yield (
            "peak memory",
            {},
            {"x inputs, output and table": memory["once"]["peak"] / memory["once"]["needed"]},
        )


def _shown(ratios: dict[str, float]) -> str:
    return ", ".join(f"{value:.2f} {label}" for label, value in ratios.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "scans", nargs="*", metavar="FILE[@VOXEL_SIZE]", help="default: a generated scene"
    )
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--peer",
        type=Path,
        default=ROOT / ".venv-spconv/bin/python",
        help="a Python with spconv; see `make peers`",
    )
    parser.add_argument("--json", type=Path, default=ROOT / "build/bench.json")
    arguments = parser.parse_args()
    scans = [Scan.read(name) for name in arguments.scans] or [Scan.generated()]
    peer = Peer(arguments.peer, "benchmarks.peer_spconv") if arguments.peer.exists() else None
    print(
        mlx_lattice.backend_info(), "" if peer else "\nspconv is left out; `make peers` installs it"
    )
    results: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(peer, arguments.rounds, Path(scratch))
        for scan in scans:
            print(
                f"\n{scan.name}: {len(scan.xyz):,} points, {len(scan.coords):,} voxels of "
                f"{scan.voxel_size}"
            )
            for name, times, ratios in (
                row for group in arguments.only for row in bench.rows(scan, group)
            ):
                results.setdefault(name, {})[scan.name] = {"seconds": times, "ratios": ratios}
                shown = "; ".join(f"{who} {1e3 * seconds:.1f} ms" for who, seconds in times.items())
                print(f"  {name}: {_shown(ratios)}  [{shown}]", flush=True)
    print("\nGeometric means")
    means = {}
    for name, by_scan in results.items():
        every = [row["ratios"] for row in by_scan.values()]
        means[name] = {label: geometric_mean(row[label] for row in every) for label in every[0]}
        print(f"  {name}: {_shown(means[name])}")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    record = {"machine": mlx_lattice.backend_info(), "results": results, "geometric_means": means}
    arguments.json.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
