"""Times event products beside brainevent and SciPy: 20,000 x 20,000 at 1% density."""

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

from mlx_lattice.events import CSR, BinaryArray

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
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps({"results": results, "geometric_mean": mean}, indent=1))


if __name__ == "__main__":
    main()
