"""brainevent's side of the event benchmark. It runs in an environment of its own."""

import time
from typing import Any

import brainevent
import jax
import numpy as np

from . import networks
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

    def prepare_plastic(self, path: str) -> None:
        """One jitted step, to which the weights are donated."""
        pre, post, pre_trace, post_trace = map(jax.numpy.asarray, np.load(path).values())
        self.matrix = self.matrix.build_weight_indices()  # or its updates are not event-driven
        state = [self.matrix.data + 0]

        def step(data: Any, matrix: Any, *vectors: Any) -> Any:
            matrix = matrix.with_data(data)
            current = brainevent.BinaryArray(vectors[0]) @ matrix
            matrix = matrix.update_on_pre(vectors[0], vectors[3], *networks.BOUNDS)
            return matrix.update_on_post(vectors[2], vectors[1], *networks.BOUNDS).data, current

        compiled = jax.jit(step, donate_argnums=0)

        def work() -> Any:
            state[0], current = compiled(state[0], self.matrix, pre, post, pre_trace, post_trace)
            return current.block_until_ready()

        work()
        self.work = work
        np.savez(path, result=work())

    def prepare_balanced(self, path: str) -> None:
        """All the steps as one compiled loop."""
        data = {name: jax.numpy.asarray(array) for name, array in np.load(path).items()}
        matrices = [
            brainevent.FixedNumPerPre(
                (weight, data[name]), shape=(len(data[name]), networks.NEURONS)
            )
            for name, weight in zip(("excitatory", "inhibitory"), networks.WEIGHTS)
        ]

        def step(_: Any, state: Any) -> Any:
            parts = state[-1][: networks.EXCITATORY], state[-1][networks.EXCITATORY :]
            inputs = [
                brainevent.BinaryArray(part) @ matrix for part, matrix in zip(parts, matrices)
            ]
            return networks.balanced_step(state, inputs[0], inputs[1], jax.numpy.where)

        zeros = jax.numpy.zeros(networks.NEURONS)
        start = data["potential"], zeros, zeros, zeros, zeros > 0
        run = jax.jit(lambda state, steps: jax.lax.fori_loop(0, steps, step, state))
        self.work = lambda: run(start, networks.STEPS)[0].block_until_ready()
        np.savez(path, result=run(start, 100)[1])

    def time(self) -> float:
        seconds = timer(self.work)()
        time.sleep(0.1)  # its threads spin for a while
        return seconds


if __name__ == "__main__":
    serve(Brainevent())
