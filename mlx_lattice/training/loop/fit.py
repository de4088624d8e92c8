"""The training loop: steps, precision, prefetch, checkpoints and ranks, for any task."""

import io
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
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
from ...events.stored import refuse_bare_matrices
from ...io.storage import PathLike, encode_tensors
from ...nn.inspection import evaluating
from ..segmentation.batches import prefetch
from .checkpoints import CHECKPOINT, Checkpoints, History, holding, state_of, take_state
from .optimizer import spread_state
from .ranks import Ranks
from .step import Step, descend
from .task import Task
from .watchdog import ending_with_neighbours

_CACHE_BYTES = 2**27
_LOADER = 1  # keeps the loader's draws apart from those of the step


@contextmanager
def bounded_cache() -> Iterator[None]:
    """MLX keeps freed buffers by size, and here sizes never repeat."""
    earlier = mx.set_cache_limit(_CACHE_BYTES)
    try:
        yield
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
        transforms.eval(batch := task.batch(step, rank))  # MLX ties a lazy array to its thread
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


def run_steps(
    model: Module,
    optimizer: Optimizer,
    task: Task[Any],
    steps: int,
    history: History,
    files: Checkpoints | None,
    ranks: Ranks,
    *,
    dtype: mx.Dtype,
    seed: int,
    checkpoint_every: int,
    score_every: int,
    progress: bool,
) -> None:
    """Go on from ``history``, and add to it. Only rank 0 has ``files``."""
    ranks.agree({"steps": steps, "seed": seed, "dtype": str(dtype)})
    if ranks.size > 1:
        _follow_rank_zero(model, optimizer, history, ranks)
        checkpoint_every, score_every = ranks.gather([checkpoint_every, score_every])[0]
    losses, running = history.losses, deque[Step]()
    if len(losses) > steps:
        raise ValueError(f"the run has done {len(losses)} steps, which is more than {steps}")
    todo, shown = range(len(losses), steps), progress and not ranks.rank
    bar = tqdm(
        total=steps,
        initial=len(losses),
        desc="training",
        unit="step",
        mininterval=0.5,
        disable=not shown,
    )

    batches = prefetch(partial(_loaded, task, seed, ranks.rank), todo)
    with bar, _deferred_interrupt() as interrupt, bounded_cache(), closing(batches):  # type: ignore[type-var]
        for step, batch in zip(todo, batches):
            _seed_thread(seed, step, ranks.rank)
            task.before_step(step, model, optimizer)
            mx.async_eval(asked := ranks.total(mx.array(int(interrupt.is_set()))))
            cast = batch if dtype == mx.float32 else task.cast(batch, dtype)
            share, counts = partial(task.loss_share, model, cast, ranks), bool(task.weight(batch))
            running.append(descend(model, optimizer, share, dtype, ranks, counts).start())
            stop, last = bool(asked), step + 1 == steps
            scoring = bool(score_every) and (last or (step + 1) % score_every == 0)
            due = stop or last or scoring or (step + 1) % checkpoint_every == 0
            # The newest step runs on while the next is built, unless its result is to be saved.
            while len(running) > (not due):
                losses.append(running.popleft().finish())
                note = "".join(
                    f", {k} {v:.3f}" for row in history.scores[-1:] for k, v in [*row.items()][1:2]
                )
                bar.set_postfix_str(f"loss {np.mean(losses[-20:]):.3f}{note}", refresh=False)
                bar.update()
                if files and len(losses) == todo[0] + 1:
                    files.begin()
            if scoring and not ranks.rank:
                scores = _scores(task, model)
                history.scores += [{"step": step + 1, **scores}] if scores else []
                scoring = bool(scores)
            if files and due:
                files.save(model, optimizer, history, scoring)
            if stop or last:
                ranks.wait()  # a launcher ends every rank as soon as one has gone
            if stop:
                if not files:
                    raise KeyboardInterrupt(f"stopped after step {len(losses)}")
                raise KeyboardInterrupt(
                    f"saved step {len(losses)} in {files.folder}; "
                    "continue with --resume, or resume=True"
                )


def fit(
    model: Module,
    optimizer: Optimizer,
    task: Task[Any],
    steps: int,
    *,
    folder: PathLike | None = None,
    resume: bool = False,
    dtype: mx.Dtype = mx.float32,
    group: Any = None,
    seed: int = 0,
    checkpoint_every: int = 50,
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
        steps: In all, those before a resumption included.
        folder: Where to keep ``checkpoint.safetensors``, and with metrics ``best.safetensors`` and
            ``validation.json``. By default nothing is written.
        resume: Whether to go on from the folder's checkpoint, if it has one. The optimizer must be
            of the same kind, and takes the stored learning rate; ``before_step`` can change that.
        dtype: Of the inputs. With float16 the loss is scaled.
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
    ranks = Ranks(group)
    files = Checkpoints(Path(folder)) if folder and not ranks.rank else None
    with (
        ending_with_neighbours(ranks),
        holding(files.folder) if files else nullcontext(),
        ExitStack() as ending,
    ):
        if files and not resume and (files.folder / CHECKPOINT).exists():
            raise FileExistsError(
                f"{folder} holds a checkpoint; resume it, or choose another folder"
            )
        ending.callback(spread_state, optimizer, model)
        history = files.restore(model, optimizer) if files else History()
        run_steps(
            model,
            optimizer,
            task,
            integer(steps, "steps", 1),
            history,
            files,
            ranks,
            dtype=dtype,
            seed=integer(seed, "seed"),
            checkpoint_every=integer(checkpoint_every, "checkpoint_every", 1),
            score_every=integer(score_every, "score_every"),
            progress=progress,
        )
    return history
