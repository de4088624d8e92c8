"""A run from its settings to its scores, as ``mlx-lattice train`` does it."""

import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlx.optimizers import AdamW

from ..core.types import integer
from ..io.storage import PathLike
from ..kernels import watching
from ..nn import SyncBatchNorm
from . import pictures
from .evaluation.scoring import Tally, score_scans
from .labelling.labeller import Labeller
from .loop.adamw import FusedAdamW
from .loop.checkpoints import History, holding, write_json
from .loop.fit import run_steps
from .loop.ranks import Ranks
from .loop.watchdog import ending_with_neighbours
from .metrics import ConfusionMatrix
from .preparation import Prepared, earlier_run, prepare, split_scans
from .runs.run import LOSS_PICTURE, METRICS, PREDICTION_PICTURE, VALIDATION_PICTURE, Run
from .runs.run_files import RUN_FILES, RunFiles, finish_replacing
from .runs.settings import DTYPES, Settings
from .scans.schema import schema_from
from .segmentation.objective import Segmentation


def _from_rank_zero(earlier: Run | None, folder: Path, ranks: Ranks) -> Run | None:
    record = ranks.gather(earlier and asdict(earlier) | {"folder": None})[0]
    if record is None:
        return None
    settings, schema = Settings(**record["settings"]), schema_from(record["schema"])
    return Run(folder, settings, schema, record["version"], tuple(record["scans_mean"]))


def _announce(ready: Prepared) -> None:
    schema, dataset = ready.run.schema, ready.dataset
    print(
        f"{len(dataset)} scan(s), {sum(dataset.class_counts):,} labelled points, "
        f"{len(schema.classes)} classes in {schema.label_field!r}\npreset {schema.preset}: "
        f"voxels of {' x '.join(map(str, schema.voxel_size))}, crops of "
        f"{ready.run.settings.crop_voxels} voxels; features: {', '.join(schema.features)}",
        flush=True,
    )


def _names(paths: tuple[str, ...]) -> set[str]:
    return {Path(path).name for path in paths}


def _fit(ready: Prepared, ranks: Ranks, earlier: Run | None, every: int, progress: bool) -> History:
    run, model, settings = ready.run, ready.model, ready.run.settings
    kind = FusedAdamW if run.version > 1 else AdamW  # which rounds otherwise
    optimizer = kind(0.0, weight_decay=0.05, bias_correction=True)
    if settings.sync_batch_norm and ranks.group:
        SyncBatchNorm.convert(model, ranks.group)
    replacing = not earlier and any((run.folder / name).exists() for name in RUN_FILES)
    files = RunFiles(run, replacing)
    history = files.restore(model, optimizer) if earlier and not ranks.rank else History()
    if earlier and _names(earlier.settings.val) != _names(settings.val):
        history.scores.clear()  # scores on other scans say nothing of which weights are best
    task = Segmentation(ready.dataset, settings, ready.validation, getattr(model, "prepare", None))
    with watching(files.note):
        run_steps(
            model,
            optimizer,
            task,
            settings.steps,
            history,
            None if ranks.rank else files,
            ranks,
            dtype=DTYPES[settings.dtype],
            seed=settings.seed,
            checkpoint_every=every,
            score_every=bool(ready.validation) * (settings.score_every or -(-settings.steps // 10)),
            progress=progress,
        )
    return history


def _score(
    run: Run, model: Any, picture: Path | None, progress: bool
) -> tuple[ConfusionMatrix, str]:
    """Score the validation scans and the held-out points; without either, the training points."""
    settings, schema = run.settings, run.schema
    labeller = Labeller(
        model, schema, units=settings.units, reading=settings.reading, progress=progress
    )
    trained_on, val = split_scans(settings)
    tally = Tally(schema.class_map, keep_points=picture is not None)
    score_scans(labeller, val, tally)
    if settings.holdout or not val:
        score_scans(labeller, trained_on, tally, holdout=settings.holdout, quiet=True)
    if picture:
        tally.draw(picture, schema)
    matrix = tally.matrix(schema.classes, dict(schema.class_names))
    return matrix, "held-out" if val or settings.holdout else "training"


def _conclude(
    run: Run, model: Any, history: History, started: float, progress: bool
) -> dict[str, Any]:
    run.save_weights(model)
    pictures.loss_curve(run.folder / LOSS_PICTURE, history.losses)
    pictures.score_curve(run.folder / VALIDATION_PICTURE, history.scores)
    matrix, scored = _score(run, model, run.folder / PREDICTION_PICTURE, progress)
    metrics = {**matrix.report(), "scored": scored, "steps": len(history.losses)}
    if best := history.best:
        metrics |= {"validation": history.scores, "best_step": best["step"]}
    write_json(run.folder / METRICS, metrics := metrics | {"seconds": time.monotonic() - started})
    if progress:
        print(f"Scores on the {scored} points:\n{matrix}")
        if best and best["step"] != len(history.losses):
            print(
                f"Step {best['step']} scored best on the validation crops; --best takes its weights"
            )
        print(f"The run is in {run.folder}")
    return metrics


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
    """Train a segmentation model into a run folder, and return the contents of ``metrics.json``.

    The scores are those of the weights after the last step. Held-out labels are read only for that.

    Args:
        settings: What to train, and on what.
        folder: The run folder. One process at a time can train into it.
        resume: Whether to go on from its checkpoint. More ``settings.steps`` extend the run.
        overwrite: Whether to replace the run in it, once the new one has a checkpoint.
        checkpoint_every: The steps between two checkpoints.
        group: An ``mx.distributed`` group. Rank 0 alone needs the folder. The others return None.
        progress: Whether to print what was chosen, a bar, and the scores.
    """
    started, ranks, folder, metrics = time.monotonic(), Ranks(group), Path(folder), None
    integer(checkpoint_every, "checkpoint_every", 1)
    with ending_with_neighbours(ranks), ExitStack() as held:
        earlier = None
        if not ranks.rank:
            held.enter_context(holding(folder))
            held.callback(finish_replacing, folder)
            earlier = earlier_run(folder, resume, overwrite)
        ready = prepare(settings, folder, earlier := _from_rank_zero(earlier, folder, ranks), ranks)
        if progress and not ranks.rank:
            _announce(ready)
        history = _fit(ready, ranks, earlier, checkpoint_every, progress)
        if not ranks.rank:
            metrics = _conclude(ready.run, ready.model.eval(), history, started, progress)
        ranks.wait()
    return metrics
