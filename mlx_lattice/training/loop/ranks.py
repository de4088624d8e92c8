"""What the processes of a distributed run say to each other. A single process is one rank."""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ...kernels import to_numpy

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MLX_WORLD_SIZE")
_GRACE = 3.0  # seconds that a rank may still need after its neighbour has ended in good order

_ending = threading.Lock()  # watchers nest, and only one may speak


def _ring_addresses() -> list[list[str]]:
    """For each rank of MLX's ring, the addresses that it listens on."""
    text = Path(name).read_text() if (name := os.environ.get("MLX_HOSTFILE")) else ""
    return list(json.loads(text.strip() or "[]"))


def launched_group() -> Any:
    """The group that ``mlx.launch`` or ``mpirun`` started, or None if this process is alone."""
    sizes = [int(os.environ[name]) for name in _SIZES if name in os.environ]
    if "MLX_HOSTFILE" in os.environ:
        sizes.append(len(_ring_addresses()))
    is_alone = max(sizes) <= 1 if sizes else "MLX_RANK" not in os.environ
    if is_alone:
        return None
    group = mx.distributed.init(strict=bool(sizes))
    return group if group.size() > 1 else None


class Ranks:
    """The processes of an ``mx.distributed`` group, or this one alone if ``group`` is None.

    Attributes:
        rank: This one's number, from 0.
        size: How many there are.
    """

    def __init__(self, group: Any = None) -> None:
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.group = group if self.size > 1 else None

    def total(self, value: mx.array) -> mx.array:
        """The lazy sum of ``value`` over the ranks."""
        return value if self.group is None else mx.distributed.all_sum(value, group=self.group)

    def wait(self) -> None:
        """Return once every rank has come this far."""
        mx.eval(self.total(mx.array(0)))

    def from_rank(self, rank: int, data: bytes) -> bytes:
        """The ``data`` that one rank gives; that of the others does not count.

        Args:
            rank: The one whose data counts.
            data: Any bytes.
        """
        if self.group is None:
            return data
        own = data if self.rank == rank else b""
        size = int(self.total(mx.array(len(own))))
        words = np.frombuffer(own.ljust(size + -size % 4 + 4, b"\0"), np.int32)
        return to_numpy(self.total(mx.array(words))).tobytes()[:size]

    def gather(self, record: Any) -> list[Any]:
        """Every rank's ``record``, which is anything that JSON can hold."""
        data = json.dumps(record).encode()
        return [json.loads(self.from_rank(rank, data)) for rank in range(self.size)]

    def agree(self, record: dict[str, Any]) -> None:
        """Raise a ValueError on every rank, unless all give the same ``record``."""
        first, *others = self.gather(record)
        for rank, other in enumerate(others, 1):
            for key in first.keys() | other.keys():
                if first.get(key) != other.get(key):
                    raise ValueError(
                        f"the ranks disagree on {key}: rank 0 has {first.get(key)}, and rank "
                        f"{rank} has {other.get(key)}"
                    )


def _ring_connections() -> int:
    """How many of this process's connections to its neighbours in MLX's ring are open."""
    import psutil

    ports = {int(address.rsplit(":", 1)[1]) for own in _ring_addresses() for address in own}
    return sum(
        each.status == psutil.CONN_ESTABLISHED and bool(ports & {each.laddr.port, each.raddr.port})
        for each in psutil.Process().net_connections("tcp")
    )


@contextmanager
def ending_with_neighbours(ranks: Ranks) -> Iterator[None]:
    """End this process with one line if a neighbour dies, since MLX's ring would wait for ever.

    No exception can reach a thread that waits inside MLX. MPI and NCCL end a job themselves.
    """
    connections = _ring_connections() if ranks.group else 0
    done = threading.Event()

    def watch() -> None:
        while connections and not done.wait(0.5):
            if _ring_connections() < connections and not done.wait(_GRACE) and _ending.acquire():
                message = f"\nmlx-lattice: error: rank {ranks.rank} lost another rank, and stops"
                print(message, file=sys.stderr, flush=True)
                os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
