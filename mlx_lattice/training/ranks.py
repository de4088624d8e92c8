"""What the processes of a distributed run say to each other. A single process is one rank."""

import json
import os
import socket
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MLX_WORLD_SIZE")
_GRACE = 3.0  # seconds that a rank may still need after its neighbour has ended in good order


def _ring_addresses() -> list[list[str]]:
    text = Path(name).read_text() if (name := os.environ.get("MLX_HOSTFILE")) else ""
    return list(json.loads(text.strip() or "[]"))


def launched_group() -> Any:
    """The group that ``mlx.launch`` or ``mpirun`` started, or None if this process is alone."""
    sizes = [int(os.environ[name]) for name in _SIZES if name in os.environ]
    if "MLX_HOSTFILE" in os.environ:
        sizes.append(len(_ring_addresses()))
    if max(sizes, default=1 + ("MLX_RANK" in os.environ)) <= 1:
        return None
    group = mx.distributed.init(strict=bool(sizes))
    return group if group.size() > 1 else None


def _ring_sockets() -> list[socket.socket]:
    """Copies of this process's own connections to its neighbours in MLX's ring."""
    ports, found = {int(a.rsplit(":", 1)[1]) for own in _ring_addresses() for a in own}, []
    for number in map(int, os.listdir("/dev/fd") if ports else ()):
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(number).st_mode):
                with socket.socket(fileno=os.dup(number)) as copy:
                    ends = copy.getsockname(), copy.getpeername()
                    if copy.family != socket.AF_UNIX and ports & {end[1] for end in ends}:
                        found.append(socket.socket(fileno=copy.detach()))
    return found


def _is_closed(connection: socket.socket) -> bool:
    try:
        return not connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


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
        own = self.rank == rank
        size = int(self.total(mx.array(len(data) * own)))
        words = np.frombuffer((data * own).ljust(size + -size % 4 + 4, b"\0"), np.int32)
        return np.array(self.total(mx.array(words))).tobytes()[:size]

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

    @contextmanager
    def watched(self) -> Iterator[None]:
        """End this process with one line if a neighbour dies, since MLX's ring would wait for ever.

        No exception can reach a thread that waits inside MLX. MPI and NCCL end a job themselves.
        """
        connections, done = _ring_sockets() if self.group else [], threading.Event()

        def watch() -> None:
            while not done.wait(0.25):
                if any(map(_is_closed, connections)) and not done.wait(_GRACE):
                    print(
                        f"\nmlx-lattice: error: rank {self.rank} lost another rank, and stops",
                        file=sys.stderr,
                        flush=True,
                    )
                    os._exit(1)

        watcher = threading.Thread(target=watch, daemon=True)
        if connections:
            watcher.start()
        try:
            yield
        finally:
            done.set()
            if connections:
                watcher.join()
            for connection in connections:
                connection.close()
