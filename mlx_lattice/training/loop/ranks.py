"""What the processes of a distributed run say to each other. A single process is one rank."""

import json
import os
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MLX_WORLD_SIZE")


def ring_addresses() -> list[list[str]]:
    """For each rank of MLX's ring, the addresses that it listens on."""
    text = Path(name).read_text() if (name := os.environ.get("MLX_HOSTFILE")) else ""
    return list(json.loads(text.strip() or "[]"))


def launched_group() -> Any:
    """The group that ``mlx.launch`` or ``mpirun`` started, or None if this process is alone."""
    sizes = [int(os.environ[name]) for name in _SIZES if name in os.environ]
    if "MLX_HOSTFILE" in os.environ:
        sizes.append(len(ring_addresses()))
    if max(sizes, default=1 + ("MLX_RANK" in os.environ)) <= 1:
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
