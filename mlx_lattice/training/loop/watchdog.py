"""Ends a rank of a distributed run when another has died."""

import os
import socket
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .ranks import Ranks, ring_addresses

_GRACE = 3.0  # seconds that a rank may still need after its neighbour has ended in good order


def _ring_sockets() -> list[socket.socket]:
    """Copies of this process's own connections to its neighbours in MLX's ring."""
    ports, found = {int(a.rsplit(":", 1)[1]) for own in ring_addresses() for a in own}, []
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


@contextmanager
def ending_with_neighbours(ranks: Ranks) -> Iterator[None]:
    """End this process with one line if a neighbour dies, since MLX's ring would wait for ever.

    No exception can reach a thread that waits inside MLX. MPI and NCCL end a job themselves.
    """
    connections, done = _ring_sockets() if ranks.group else [], threading.Event()

    def watch() -> None:
        while not done.wait(0.25):
            if any(map(_is_closed, connections)) and not done.wait(_GRACE):
                print(
                    f"\nmlx-lattice: error: rank {ranks.rank} lost another rank, and stops",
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
