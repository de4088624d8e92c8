"""brainevent's side of the event benchmark. It runs in an environment of its own."""

import time

import brainevent
import jax
import numpy as np

from .timing import serve, timer

brainevent.config.set_numba_parallel(True)


class Brainevent:
    def load(self, path: str) -> None:
        data = np.load(path)
        arrays = tuple(jax.numpy.asarray(data[name]) for name in ("data", "indices", "indptr"))
        self.matrix = brainevent.CSR(arrays, shape=tuple(data["shape"].tolist()))

    def prepare(self, left: bool, path: str) -> None:
        """Compile the product with the events in ``path``, and leave its result there."""
        events, mark = jax.numpy.asarray(np.load(path)), brainevent.BinaryArray
        # Once outside jit, so that whatever structure it builds on first use is kept.
        mark(events) @ self.matrix if left else self.matrix @ mark(events)
        product = jax.jit(lambda matrix, x: mark(x) @ matrix if left else matrix @ mark(x))
        self.work = lambda: product(self.matrix, events).block_until_ready()
        np.save(path, self.work())  # type: ignore[no-untyped-call]

    def time(self) -> float:
        seconds = timer(self.work)()
        time.sleep(0.1)  # its threads spin for a while
        return seconds


if __name__ == "__main__":
    serve(Brainevent())
