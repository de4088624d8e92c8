"""The training loop behind ``mlx-lattice train``."""

import math
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.optimizers import AdamW
from tqdm import tqdm

from ..io import find_scans, read_points
from ..io.storage import PathLike
from ..kernels import Call, watching
from ..models import MinkUNet
from ..nn import SyncBatchNorm
from . import pictures
from .batches import Augmentation, Batch, collate, prefetch
from .dataset import ScanDataset, held_out, naming
from .features import column_names
from .fields import labels_of
from .inference import bounded_cache, predict
from .metrics import ConfusionMatrix, class_weights
from .run import CHECKPOINT, CONFIG, DTYPES, METRICS, PICTURES, WEIGHTS, Run, Settings, write_json
from .step import Step, build_step

_RUN_FILES = (CHECKPOINT, WEIGHTS, METRICS, *PICTURES, CONFIG)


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


def _poll_ranks(flag: bool, group: Any) -> mx.array:
    """How many ranks raise the flag. The sum is started, and is waited for when it is read."""
    count = mx.array(int(flag))
    if group is not None:
        count = mx.distributed.all_sum(count, group=group, stream=mx.cpu)
        mx.async_eval(count)
    return count


def _any_rank(flag: bool, group: Any) -> bool:
    return bool(_poll_ranks(flag, group))


def _learning_rate(settings: Settings, step: int) -> float:
    """A short warm-up, then a cosine."""
    warmth = min(1, (step + 1) / (0.05 * settings.steps))
    return settings.learning_rate * warmth * (1 + math.cos(math.pi * step / settings.steps)) / 2


def _split_scans(settings: Settings) -> tuple[list[Path], list[Path]]:
    """Those to train on and those to score whole. If all are to be scored, all are trained on."""
    scans, val = find_scans(settings.scans), find_scans(settings.val)
    scored, named = ({path.resolve() for path in paths} for paths in (val, scans))
    if named <= scored:
        return scans, [path for path in val if path.resolve() not in named]
    return [path for path in scans if path.resolve() not in scored], val


def _prepare(
    settings: Settings, folder: Path, resume: bool, overwrite: bool
) -> tuple[Run, ScanDataset]:
    if folder.is_file() or (folder / "graph.mlir").exists():
        raise FileExistsError(f"{folder} is a file or an artifact, not a run folder")
    earlier = Run.open(folder) if resume and (folder / CONFIG).exists() else None
    if not (earlier or overwrite) and any((folder / name).exists() for name in _RUN_FILES):
        raise FileExistsError(f"{folder} holds a run; pass --resume, --overwrite or another --out")
    if earlier and (folder / WEIGHTS).exists() and not (folder / CHECKPOINT).exists():
        raise ValueError(f"the run in {folder} is finished, and has no checkpoint to resume from")
    for field in fields(Settings) if earlier else ():
        was, now = (getattr(s, field.name) for s in (earlier and earlier.settings, settings))
        if was != now and field.name not in ("scans", "val"):
            raise ValueError(f"cannot resume with {field.name}={now}: the run has {was}")
    names = ("label_field", "features", "classes", "ignore_label", "voxel_size", "holdout")
    scans, val = _split_scans(settings)
    if len(val) < len(find_scans(settings.val)):
        warnings.warn("every training scan is also in --val; they are trained on", stacklevel=1)
    dataset = ScanDataset(scans, **{name: getattr(settings, name) for name in names})
    schema = dataset.schema
    if earlier and not (
        (earlier.schema.classes, earlier.schema.features) == (schema.classes, schema.features)
        and np.allclose(earlier.schema.mean, schema.mean, rtol=1e-6)
    ):
        raise ValueError(f"cannot resume: these are not the scans that {folder} was started on")
    for path in val[:1]:  # a mistake here should not wait for the end
        cloud = read_points(path)
        with naming(path):
            labels_of(cloud, schema.label_field)
            column_names(cloud, schema.features)
    return Run(folder, settings, earlier.schema if earlier else schema), dataset


def _fit(
    run: Run, dataset: ScanDataset, group: Any, progress: bool, resume: bool, every: int
) -> tuple[MinkUNet, list[float]]:
    settings, schema, rank = run.settings, run.schema, group.rank() if group else 0
    mx.random.seed(settings.seed)
    model, optimizer = run.new_model(), AdamW(0.0, weight_decay=0.05, bias_correction=True)
    if settings.sync_batch_norm and group:
        SyncBatchNorm.convert(model, group)
    losses = run.restore(model, optimizer) if resume else []
    if _any_rank(bool(losses), group) and not losses:
        raise ValueError(
            f"rank {rank} finds no checkpoint in {run.folder}; every rank needs a copy"
        )
    weights = mx.array(class_weights(dataset.class_counts))
    radius = dataset.radius_for(settings.crop_voxels)
    augment = Augmentation(jitter=0.02 * schema.voxel_size[0])

    def batch_for(step: int) -> Batch:
        # Each crop has its own generator, so a resumed or a distributed run draws the same ones.
        crops = range(rank * settings.crops, (rank + 1) * settings.crops)
        generators = [np.random.default_rng([settings.seed, step, crop]) for crop in crops]
        samples = [augment(dataset.sample(rng, radius), rng) for rng in generators]
        batch = collate(samples, schema.voxel_size, len(schema.classes))
        model.prepare(batch.x)
        return batch

    begun = bool(losses)
    bar = tqdm(
        total=settings.steps,
        initial=len(losses),
        desc="training",
        unit="step",
        mininterval=0.5,
        disable=not progress,
    )
    running: deque[Step] = deque()
    steps, dtype, used = range(len(losses), settings.steps), DTYPES[settings.dtype], {}

    def note(call: Call) -> None:
        if call.problem:
            used[call.problem] = call.variant.name

    with bar, _deferred_interrupt() as interrupt, bounded_cache(), watching(note):
        for step, batch in zip(steps, prefetch(batch_for, steps)):
            optimizer.learning_rate = _learning_rate(settings, step)
            asked = _poll_ranks(interrupt.is_set(), group)
            running.append(build_step(model, optimizer, batch, weights, dtype, group).start())
            stop = bool(asked)
            due = stop or (step + 1) % every == 0 or step + 1 == settings.steps
            # The newest step runs on while the next is built, unless its result is to be saved.
            while len(running) > (not due):
                losses.append(running.popleft().finish())
                bar.set_postfix_str(f"loss {np.mean(losses[-20:]):.3f}", refresh=False)
                bar.update()
            # An earlier run stays whole until this one has a checkpoint to put in its place.
            if rank == 0 and losses and not begun and (due or not (run.folder / CONFIG).exists()):
                for name in _RUN_FILES:
                    (run.folder / name).unlink(missing_ok=True)
                run.save()
                begun = True
            if rank == 0 and due:
                run.record_kernels({str(problem): name for problem, name in used.items()})
                run.save_checkpoint(model, optimizer, losses)
            if stop:
                raise KeyboardInterrupt(
                    f"saved step {len(losses)} in {run.folder}; continue with --resume"
                )
    model.eval()
    return model, losses


def _score(run: Run, model: MinkUNet) -> tuple[ConfusionMatrix, str]:
    """Score the validation scans and the held-out points; without either, the training points."""
    settings, matrix = run.settings, ConfusionMatrix(run.schema.classes)
    trained_on, val = _split_scans(settings)
    scans = [(path, 0.0) for path in val]
    if settings.holdout or not val:
        scans += [(path, settings.holdout) for path in trained_on]
    for i, (path, holdout) in enumerate(scans):
        cloud = read_points(path)
        with naming(path):
            rows = held_out(cloud, holdout) if holdout else cloud.finite
            truth = labels_of(cloud, run.schema.label_field)[rows]
            predicted = predict(model, run.schema, cloud, only=rows if holdout else None)[rows]
        matrix.update(truth, predicted)
        if i == 0:
            pictures.comparison(
                run.folder / PICTURES[1], cloud.xyz[rows], truth, predicted, run.schema
            )
    return matrix, "held-out" if val or settings.holdout else "training"


def train(
    settings: Settings,
    folder: PathLike,
    *,
    resume: bool = False,
    overwrite: bool = False,
    checkpoint_every: int = 50,
    group: Any = None,
    progress: bool = False,
) -> dict[str, Any] | None:
    """Train a U-Net into a run folder, and return the contents of its ``metrics.json``.

    The model is the one after the last step; held-out labels are read only to score it. In an
    ``mx.distributed`` group, rank 0 alone writes and returns anything.
    """
    started, writes = time.monotonic(), group is None or group.rank() == 0
    run, dataset = _prepare(settings, Path(folder), resume, overwrite)
    _any_rank(False, group)  # every rank has looked at the folder before it changes
    if writes and progress:
        schema = run.schema
        print(
            f"{len(dataset)} scan(s), {sum(dataset.class_counts):,} labelled points, "
            f"{len(schema.classes)} classes in {schema.label_field!r}; voxels of "
            f"{' x '.join(map(str, schema.voxel_size))}; features: "
            f"{', '.join(schema.features)}",
            flush=True,
        )
    model, losses = _fit(run, dataset, group, progress and writes, resume, checkpoint_every)
    if not writes:
        return None
    run.save_weights(model)
    pictures.loss_curve(run.folder / PICTURES[0], losses)
    matrix, scored = _score(run, model)
    metrics = {
        **matrix.report(),
        "scored": scored,
        "steps": len(losses),
        "seconds": time.monotonic() - started,
    }
    write_json(run.folder / METRICS, metrics)
    if progress:
        print(f"Scores on the {scored} points:\n{matrix}\nThe run is in {run.folder}")
    return metrics
