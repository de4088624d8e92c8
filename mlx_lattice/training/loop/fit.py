"""The training loop: steps, precision, prefetch, checkpoints and ranks, for any task."""

import io
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Module
from mlx.optimizers import Optimizer
from mlx.utils import tree_flatten
from tqdm import tqdm

from ... import transforms
from ...core.types import integer
from ...defaults import CHECKPOINT_EVERY
from ...events.stored import refuse_bare_matrices
from ...kernels import backend_name, checked_together
from ...nn.inspection import evaluating
from ...storage.files import PathLike, locked
from ...storage.records import encode_tensors
from ..stages import prefetch
from .checkpoints import CHECKPOINT, Checkpoints, History, state_of, take_state
from .optimizer import spread_state
from .ranks import Ranks, ending_with_neighbours
from .step import Step, descend
from .task import Task

_LEAST_CACHE_BYTES, _MOST_CACHE_BYTES, _CACHED_STEPS = 2**27, 2**31, 4
_LOADER = 1  # keeps the loader's draws apart from those of the step


def cache_limit(step_bytes: int) -> int:
    """The freed memory to keep on Metal, where a new buffer is dear and sizes come in classes."""
    return min(max(_CACHED_STEPS * step_bytes, _LEAST_CACHE_BYTES), _MOST_CACHE_BYTES)


@contextmanager
def _bounded_cache() -> Iterator[Callable[[], None]]:
    """MLX keeps freed buffers by size, without end. This gives what to call once a step runs."""
    earlier, idle, largest = mx.set_cache_limit(_LEAST_CACHE_BYTES), mx.get_active_memory(), 0

    def follow_step() -> None:
        nonlocal largest
        if backend_name() == "metal":
            largest = max(largest, mx.get_active_memory() - idle)
            mx.set_cache_limit(cache_limit(largest))

    try:
        yield follow_step
    finally:
        mx.set_cache_limit(earlier)


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C, or signal handled like it, into a flag to be seen between steps."""
    flag, numbers = threading.Event(), []
    if threading.current_thread() is threading.main_thread():
        numbers = [n for n in signal.Signals if signal.getsignal(n) is signal.default_int_handler]

    def restore() -> None:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)

    def handle(*_: Any) -> None:
        flag.set()
        restore()

    for number in numbers:
        signal.signal(number, handle)
    try:
        yield flag
    finally:
        restore()


def _follow_rank_zero(model: Module, optimizer: Optimizer, history: History, ranks: Ranks) -> None:
    tree, metadata = state_of(model, optimizer, history.losses)
    data = ranks.from_rank(
        0, b"" if ranks.rank else encode_tensors(dict(tree_flatten(tree)), metadata)
    )
    if ranks.rank:
        stream: Any = io.BytesIO(data)
        stream.name = CHECKPOINT
        state: Any = mx.load(stream, return_metadata=True)
        history.losses = take_state(model, optimizer, state[0], state[1], "rank 0's state")


def _seed_thread(*numbers: int) -> None:
    """Each thread has an MLX generator of its own."""
    mx.random.seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


def _loaded(task: Task[Any], seed: int, rank: int, step: int) -> Any:
    _seed_thread(seed, step, rank, _LOADER)
    try:
        batch = task.batch(step, rank)
        transforms.eval(batch)  # MLX ties a lazy array to its thread
    except RuntimeError as error:
        if "in current thread" not in str(error):
            raise
        raise ValueError(
            "Task.batch runs on a loader thread, which cannot use another thread's unevaluated "
            "arrays; call mlx_lattice.eval on the data before fit"
        ) from error
    return batch


def _scores(task: Task[Any], model: Module) -> dict[str, float]:
    with evaluating(model):
        given = task.metrics(model)
    try:
        scores = {name: float(value) for name, value in given.items()}
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"Task.metrics must give a dict of numbers, got {given!r:.200}") from None
    if "step" in scores:
        raise ValueError("Task.metrics cannot name a score 'step', which the history keeps")
    return scores


def _is_due(step: int, every: int, steps: int) -> bool:
    return every > 0 and (step % every == 0 or step == steps)


def _report(bar: "tqdm[Any]", history: History) -> None:
    note = f"loss {np.mean(history.losses[-20:]):.3f}"
    if history.scores:
        _, (name, score), *_ = history.scores[-1].items()
        note += f", {name} {score:.3f}"
    bar.set_postfix_str(note, refresh=False)
    bar.update()


@dataclass
class _Loop:
    """One call of ``fit``. Only rank 0 has ``files``."""

    model: Module
    optimizer: Optimizer
    task: Task[Any]
    history: History
    files: Checkpoints | None
    ranks: Ranks
    dtype: mx.Dtype
    seed: int

    def build_step(self, step: int, batch: Any) -> Step:
        _seed_thread(self.seed, step, self.ranks.rank)
        self.task.before_step(step, self.model, self.optimizer)
        cast = batch if self.dtype == mx.float32 else self.task.cast(batch, self.dtype)
        share = partial(self.task.loss_share, self.model, cast, self.ranks)
        counts = bool(self.task.weight(batch))
        build = partial(descend, self.model, self.optimizer, share, self.dtype, self.ranks, counts)
        return checked_together(build, lambda built: built.earlier.restore())

    def save(self, with_scores: bool) -> None:
        scores = _scores(self.task, self.model) if with_scores and not self.ranks.rank else {}
        if scores:
            self.history.scores.append({"step": len(self.history.losses), **scores})
        if self.files:
            self.files.save(self.model, self.optimizer, self.history, bool(scores))

    def interruption(self) -> KeyboardInterrupt:
        step = len(self.history.losses)
        if not self.files:
            return KeyboardInterrupt(f"stopped after step {step}")
        return KeyboardInterrupt(
            f"saved step {step} in {self.files.folder}; continue with `resume=True`"
        )

    def run(self, todo: range, checkpoint_every: int, score_every: int, bar: "tqdm[Any]") -> None:
        load = partial(_loaded, self.task, self.seed, self.ranks.rank)
        batches = prefetch(load, todo, threads=self.task.loader_threads)
        running = deque[Step]()
        with _deferred_interrupt() as interrupt, _bounded_cache() as follow_step, closing(batches):
            for step, batch in zip(todo, batches):
                requests = self.ranks.total(mx.array(int(interrupt.is_set())))
                mx.async_eval(requests)
                built = self.build_step(step, batch)
                stops = bool(requests)  # which waits for a rank that is still scoring or saving
                running.append(built.start())
                follow_step()
                scores = _is_due(step + 1, score_every, todo.stop)
                saves = stops or scores or _is_due(step + 1, checkpoint_every, todo.stop)
                # The newest step runs on while the next is built, unless its result is to be saved.
                while len(running) > (0 if saves else 1):
                    self.history.losses.append(running.popleft().finish())
                    _report(bar, self.history)
                    if self.files and len(self.history.losses) == todo.start + 1:
                        self.files.begin()
                if saves:
                    self.save(scores)
                if stops:
                    self.ranks.wait()  # a launcher ends every rank as soon as one has gone
                    raise self.interruption()
            self.ranks.wait()
            if self.ranks.total(mx.array(int(interrupt.is_set()))):  # during the last step
                raise self.interruption()


def _opened(
    folder: PathLike | Checkpoints | None, resume: bool, stack: ExitStack
) -> Checkpoints | None:
    """A run brings its own files, in a folder that it holds already."""
    if folder is None or isinstance(folder, Checkpoints):
        return folder
    stack.enter_context(locked(Path(folder)))
    if not resume and Path(folder, CHECKPOINT).exists():
        raise FileExistsError(f"{folder} holds a checkpoint; resume it, or choose another folder")
    return Checkpoints(Path(folder))


def fit(
    model: Module,
    optimizer: Optimizer,
    task: Task[Any],
    steps: int,
    *,
    folder: PathLike | Checkpoints | None = None,
    resume: bool = False,
    dtype: mx.Dtype = mx.float32,
    group: Any = None,
    seed: int = 0,
    checkpoint_every: int = CHECKPOINT_EVERY,
    score_every: int = 0,
    progress: bool = False,
) -> History:
    """Train any model in place, and return the losses and the scores.

    A step whose loss or gradient is not finite is undone, and raises FloatingPointError. Ctrl-C
    saves a checkpoint first.

    Args:
        model: It runs in the mode that it is in, and in evaluation mode for the metrics.
        optimizer: Any of MLX's, with parameter groups too.
        task: Gives the batches, the loss and the metrics.
        steps: The steps in all, those before a resumption included.
        folder: Where to keep ``checkpoint.safetensors``, and with metrics ``best.safetensors`` and
            ``validation.json``. By default nothing is written.
        resume: Whether to go on from the folder's checkpoint, if it has one. The optimizer must be
            of the same kind, and takes the stored learning rate; ``before_step`` can change that.
        dtype: The type of the inputs. With float16 the loss is scaled.
        group: An ``mx.distributed`` group. All ranks start from the state of rank 0, which alone
            reads and writes the folder. If one dies, the others end their process with one line.
        seed: Together with the step and the rank, it seeds MLX's generator before each step,
            and the loader's before each batch.
        checkpoint_every: The steps between two checkpoints.
        score_every: The steps between two calls of ``task.metrics``, or 0 for none.
        progress: Whether to show a bar.
    """
    if not isinstance(task, Task):
        raise ValueError(f"task must be a training.Task, got {type(task).__name__}")
    refuse_bare_matrices(model)
    steps, seed = integer(steps, "steps", 1), integer(seed, "seed")
    periods = [
        integer(checkpoint_every, "checkpoint_every", 1),
        integer(score_every, "score_every"),
    ]
    ranks = Ranks(group)
    with ending_with_neighbours(ranks), ExitStack() as stack:
        files = None if ranks.rank else _opened(folder, resume, stack)
        stack.callback(spread_state, optimizer, model)
        history = files.restore(model, optimizer) if files and resume else History()
        ranks.agree({"steps": steps, "seed": seed, "dtype": str(dtype)})
        if ranks.size > 1:
            _follow_rank_zero(model, optimizer, history, ranks)
            periods = ranks.gather(periods)[0]
        done = len(history.losses)
        if done > steps:
            raise ValueError(f"the run has done {done} steps, which is more than {steps}")
        is_hidden = bool(ranks.rank) or not progress
        bar = tqdm(
            None, "training", steps, initial=done, unit="step", mininterval=0.5, disable=is_hidden
        )
        loop = _Loop(model, optimizer, task, history, files, ranks, dtype, seed)
        loop.run(range(done, steps), periods[0], periods[1], stack.enter_context(bar))
    return history
