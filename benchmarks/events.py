"""Times event products beside brainevent and SciPy: 20,000 x 20,000 at 1% density.

Then a plastic step on that matrix, and a balanced network, beside brainevent.
"""

import argparse
import json
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from scipy import sparse

from mlx_lattice.events import CSR, BinaryArray, FixedNumPerPre

from . import networks
from .cases import Work, evaluated
from .timing import ROOT, Peer, check_agreement, geometric_mean, interleave, timer

SIZE = 20_000


def contenders(
    matrix: CSR, by_row: Any, by_column: Any, events: Any, left: bool
) -> dict[str, Work]:
    ours, values = mx.array(events), events.astype(np.float32)
    by_event = by_row if left else by_column  # a row per event

    def selected() -> Any:
        if events.ndim == 1:
            rows = np.flatnonzero(events)
            return values[rows] @ by_event[rows]
        rows = np.flatnonzero(events.any(axis=int(not left)))
        return values[:, rows] @ by_event[rows] if left else by_event[rows].T @ values[rows]

    return {
        "ours": evaluated(
            lambda: BinaryArray(ours) @ matrix if left else matrix @ BinaryArray(ours)
        ),
        "SciPy, dense": lambda: values @ by_row if left else by_row @ values,
        "SciPy, selected rows": selected,
    }


def plastic(matrix: CSR) -> tuple[Work, dict[str, Any], Any]:
    """Propagate, then both updates, at 1% firing. Gives the work, its inputs and a result."""
    rng, state = np.random.default_rng(1), [matrix.with_data(matrix.data + 0)]
    shared: dict[str, Any] = {name: rng.random(SIZE) < 0.01 for name in ("pre", "post")}
    shared |= {name: rng.normal(0, 0.01, SIZE).astype("f") for name in ("pre_trace", "post_trace")}
    pre, post, pre_trace, post_trace = map(mx.array, shared.values())

    def work() -> Any:
        current = BinaryArray(pre) @ state[0]
        state[0] = state[0].update_on_pre(pre, post_trace, *networks.BOUNDS)
        state[0] = state[0].update_on_post(pre_trace, post, *networks.BOUNDS)
        mx.eval(current, state[0].data)
        return current

    work()
    return work, shared, work()


def balanced(_: CSR) -> tuple[Work, dict[str, Any], Any]:
    """A tenth of a second of the network, compiled twenty steps at a time."""
    rng, count, first = np.random.default_rng(2), networks.NEURONS, networks.EXCITATORY
    targets = rng.integers(0, count, (count, int(count * networks.CONNECTED)), np.int32)
    shared: dict[str, Any] = {"excitatory": targets[:first], "inhibitory": targets[first:]}
    matrices = [
        FixedNumPerPre((w, t), shape=(len(t), count))
        for w, t in zip(networks.WEIGHTS, shared.values())
    ]
    shared["potential"] = rng.normal(-55, 2, count).astype("f")
    start = mx.array(shared["potential"]), *[mx.zeros(count)] * 3, mx.zeros(count, mx.bool_)

    @mx.compile
    def some_steps(state: Any) -> Any:
        for _ in range(20):
            parts = mx.split(state[-1], [first])
            inputs = [BinaryArray(part) @ matrix for part, matrix in zip(parts, matrices)]
            state = networks.balanced_step(state, inputs[0], inputs[1], mx.where)
        return state

    def run(steps: int = networks.STEPS) -> Any:
        state = start
        for _ in range(steps // 20):
            mx.async_eval(state := some_steps(state))
        mx.eval(state)
        return state[1]

    return run, shared, run(100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--peer",
        type=Path,
        default=ROOT / ".venv-brainevent/bin/python",
        help="a Python with brainevent; see `make peers`",
    )
    parser.add_argument("--json", type=Path, default=ROOT / "build/bench-events.json")
    arguments = parser.parse_args()
    rng, results = np.random.default_rng(0), {}
    by_row = sparse.random_array(
        (SIZE, SIZE), density=0.01, format="csr", dtype=np.float32, rng=rng
    )
    by_column, matrix = by_row.T.tocsr(), CSR.from_scipy(by_row)
    peer = Peer(arguments.peer, "benchmarks.peer_brainevent") if arguments.peer.exists() else None
    with tempfile.TemporaryDirectory() as scratch:
        if peer:
            np.savez(
                f"{scratch}/matrix.npz",
                data=by_row.data,
                indices=by_row.indices,
                indptr=by_row.indptr,
                shape=by_row.shape,
            )
            peer("load", f"{scratch}/matrix.npz")
        else:
            print("brainevent is left out; `make peers` installs it")
        for batch, firing, left in product((1, 32), (0.01, 0.1), (True, False)):
            side = "events @ matrix" if left else "matrix @ events"
            name = f"{side}, batch {batch}, {firing:.0%} firing"
            events = (
                rng.random(SIZE if batch == 1 else (batch, SIZE) if left else (SIZE, batch))
                < firing
            )
            works = contenders(matrix, by_row, by_column, events, left)
            for work in works.values():
                check_agreement(name, works["ours"](), work())
            timers = {who: timer(work) for who, work in works.items()}
            if peer:
                np.save(f"{scratch}/events.npy", events)
                peer("prepare", left, f"{scratch}/events.npy")
                check_agreement(name, works["ours"](), np.load(f"{scratch}/events.npy"))
                timers["brainevent"] = partial(peer, "time")
            times = interleave(timers, arguments.rounds)
            ratio = min(seconds for who, seconds in times.items() if who != "ours") / times["ours"]
            results[name] = {"seconds": times, "ratio": ratio}
            shown = "; ".join(f"{who} {1e3 * seconds:.3f} ms" for who, seconds in times.items())
            print(f"{name}: {ratio:.2f}x the best peer  [{shown}]", flush=True)
        mean = geometric_mean(row["ratio"] for row in results.values())  # type: ignore[misc]
        print(f"Geometric mean: {mean:.2f}x")
        for make in (plastic, balanced):
            work, shared, result = make(matrix)
            name, timers = make.__name__, {"ours": timer(work)}
            if peer:
                np.savez(path := f"{scratch}/case.npz", **shared)
                peer(f"prepare_{name}", path)
                check_agreement(name, result, np.load(path)["result"])
                timers["brainevent"] = partial(peer, "time")
            times = interleave(timers, arguments.rounds)
            ratio = times.get("brainevent", np.nan) / times["ours"]
            results[name] = {"seconds": times, "ratio": ratio}
            shown = "; ".join(f"{who} {1e3 * seconds:.3f} ms" for who, seconds in times.items())
            print(f"{name}: {ratio:.2f}x brainevent  [{shown}]", flush=True)
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps({"results": results, "geometric_mean": mean}, indent=1))


if __name__ == "__main__":
    main()
