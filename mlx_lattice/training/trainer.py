"""A run from its settings to its scores, as ``mlx-lattice train`` does it."""

import math
import os
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ..clouds.roles import plain
from ..core.types import integer
from ..defaults import CHECKPOINT_EVERY
from ..io import find_scans
from ..kernels import warn, watching
from ..models.transfer import inherit
from ..nn import SyncBatchNorm
from ..storage.files import PathLike, identity, locked, undo_replacing
from ..storage.records import write_json
from . import pictures
from .evaluation.scoring import Tally, score_scans
from .labelling.labeller import Labeller
from .loop.checkpoints import CHECKPOINT, WEIGHTS, History
from .loop.fit import fit
from .loop.optimizer import FusedAdamW
from .loop.ranks import Ranks, ending_with_neighbours
from .metrics import ConfusionMatrix
from .runs.networks import (
    build_network,
    check_trainable,
    network_config,
    segmenter_name,
    takes_widths,
)
from .runs.run import BUILTIN, CONFIG, METRICS, RUN_FILES, Run, RunFiles
from .runs.settings import Settings, fine_tuning, given_settings, named_classes, resumed
from .scans.schema import Schema, schema_from
from .segmentation.dataset import ScanDataset
from .segmentation.objective import Segmentation

_SCORINGS = 10


def _earlier_run(folder: Path, settings: Settings, resume: bool, overwrite: bool) -> Run | None:
    """The run to resume, if any. The folder is locked."""
    undo_replacing(folder, RUN_FILES)
    held = [name for name in RUN_FILES if (folder / name).exists()]
    earlier = Run.open(folder) if resume and (CONFIG in held or not settings.scans) else None
    if held and not (earlier or overwrite):
        what = "a run" if CONFIG in held else f"a run's {held[0]}"
        raise FileExistsError(
            f"{folder} holds {what}; pass `resume=True`, `overwrite=True` or another folder"
        )
    if earlier and WEIGHTS in held and CHECKPOINT not in held:
        raise ValueError(f"the run in {folder} is finished, and has no checkpoint to resume from")
    return earlier


def _from_rank_zero(earlier: Run | None, folder: Path, ranks: Ranks) -> Run | None:
    record = ranks.gather(earlier and asdict(earlier) | {"folder": None})[0]
    if record is None:
        return None
    settings, schema = Settings(**record["settings"]), schema_from(record["schema"])
    mean = tuple(record["scans_mean"])
    return Run(folder, settings, schema, scans_mean=mean, network=record["network"])


@dataclass(frozen=True)
class _Prepared:
    run: Run
    model: Any
    dataset: ScanDataset
    validation: ScanDataset | None


def _split_scans(settings: Settings) -> tuple[list[Path], list[Path]]:
    """Those to train on and those to score whole. If all are to be scored, all are trained on."""
    scans, val = find_scans(settings.scans), find_scans(settings.val)
    scored, named = (set(map(identity, paths)) for paths in (val, scans))
    if named <= scored:
        return scans, [path for path in val if identity(path) not in named]
    return [path for path in scans if identity(path) not in scored], val


def _from_folders(scans: list[Path], given: tuple[str, ...]) -> list[Path]:
    named = set(map(Path, given))
    return [path for path in scans if path not in named]


def _dataset(settings: Settings, scans: list[Path], like: Schema | None) -> ScanDataset:
    names = "label_field features classes ignore_label voxel_size holdout preset units class_map"
    options = {name: getattr(settings, name) for name in names.split()}
    # The labels are these scans' own, whichever run the features come from.
    like = like and replace(like, label_field="", classes=(), class_map=())
    optional = _from_folders(scans, settings.scans)
    return ScanDataset(scans, **options, reading=settings.reading, like=like, optional=optional)


def _validation(settings: Settings, scans: list[Path], schema: Schema) -> ScanDataset | None:
    if not scans:
        return None
    try:
        return ScanDataset(
            scans,
            features=settings.features,
            units=settings.units,
            reading=settings.reading,
            like=schema,
            optional=_from_folders(scans, settings.val),
        )
    except ValueError as error:
        raise ValueError(f"`val`: {error}") from None


def _check_same_scans(earlier: Run, dataset: ScanDataset) -> None:
    mean = earlier.scans_mean if earlier.settings.init else earlier.schema.mean
    same = earlier.schema.classes == dataset.schema.classes and (
        not mean or np.allclose(mean, dataset.measured_mean, rtol=1e-6)
    )
    if not same:
        raise ValueError(
            f"cannot resume: these are not the scans that {earlier.folder} was started on"
        )


def _agreed(schema: Schema, ranks: Ranks) -> Schema:
    """Rank 0's, if the others differ from it only by rounding, as other machines may."""
    first, own = schema_from(ranks.gather(asdict(schema))[0]), asdict(schema)
    for name in ("mean", "deviation", "spacing", "limits"):
        theirs = getattr(first, name)
        if np.shape(own[name]) == np.shape(theirs) and np.allclose(own[name], theirs, 1e-4, 1e-6):
            own[name] = theirs
    ranks.agree(own)
    return first


def _absolute_paths(settings: Settings) -> dict[str, Any]:
    """So that a run resumes from any working directory."""
    paths: dict[str, Any] = {
        name: tuple(map(os.path.abspath, getattr(settings, name))) for name in ("scans", "val")
    }
    if settings.init and not settings.init.startswith(BUILTIN):
        paths["init"] = os.path.abspath(settings.init)
    return paths


def _settled(settings: Settings, earlier: Run | None) -> tuple[Settings, Run | None]:
    """The settings with what they leave to an earlier run, and the run to start from."""
    asked = given_settings(settings)
    asked |= {name: paths for name, paths in _absolute_paths(settings).items() if name in asked}
    if "model" in asked:
        asked["model"] = segmenter_name(asked["model"])
    if earlier:
        before = replace(earlier.settings, **_absolute_paths(earlier.settings))
        return resumed(asked, before, earlier.schema), None
    if not settings.scans:
        raise ValueError("name at least one scan or folder to train on")
    if settings.init:
        start = Run.open(settings.init)
        return fine_tuning(asked, start.settings, start.schema), start
    settings = Settings(**asked)
    if asked.keys() & {"widths", "depth"} and not takes_widths(settings.model):
        raise ValueError(
            f"{settings.model} has no config_from_widths, so it takes neither `widths` nor "
            "`depth`; give its own arguments in `model_config`"
        )
    # Without the reading that a stored run is built with.
    check_trainable(build_network(settings.model, network_config(settings), 1, 2))
    return settings, None


def _new_schema(settings: Settings, found: Schema, start: Run | None) -> Schema:
    new_classes = sorted(set(found.classes) - set(start.schema.classes)) if start else []
    if new_classes and not settings.classes:
        warn(f"the labels {new_classes} become new classes; `classes` names those to learn")
    if 0 in found.classes and plain(found.label_field) == "classification" and not settings.classes:
        warn("0 is learned as a class; if it means never classified, pass `ignore_label=0`")
    if lost := [code for code in found.noise_classes if code not in found.classes]:
        warn(f"without the classes {lost}, the model may take noise for ground")
    keeps_names = start and (start.schema.classes == found.classes or found.noise_classes)
    inherited = tuple(
        pair for pair in found.class_names if keeps_names and pair[0] in found.classes
    )
    return replace(
        found, class_names=named_classes(settings.class_names, found.classes) or inherited
    )


def _prepare(settings: Settings, folder: Path, earlier: Run | None, ranks: Ranks) -> _Prepared:
    """``earlier`` is the run that rank 0 resumes."""
    settings, start = _settled(settings, earlier)
    trained = start.model() if start else None
    ranks.agree({k: v for k, v in asdict(settings).items() if k not in ("scans", "val", "init")})
    scans, val = _split_scans(settings)
    if len(val) < len(find_scans(settings.val)):
        warn("every training scan is also in `val`; they are trained on")
    base = earlier or start
    dataset = _dataset(settings, scans, base.schema if base else None)
    if earlier:
        _check_same_scans(earlier, dataset)
    schema = earlier.schema if earlier else _new_schema(settings, dataset.schema, start)
    dataset.schema = schema = _agreed(schema, ranks)
    run = replace(earlier, settings=settings) if earlier else Run(folder, settings, schema)
    if start:
        run = replace(run, scans_mean=tuple(dataset.measured_mean.tolist()), network=start.network)
    mx.random.seed(settings.seed)
    model = run.new_model()
    if start and trained is not None:
        wider = replace(run, schema=replace(schema, classes=(*schema.classes, 0))).new_model()
        inherit(model, wider, trained, start.schema.classes, schema.classes)
    validation = None if ranks.rank else _validation(settings, val, schema)
    return _Prepared(run, model, dataset, validation)


def _announce(ready: _Prepared) -> None:
    schema, dataset = ready.run.schema, ready.dataset
    print(
        f"{len(dataset)} scan(s), {sum(dataset.class_counts):,} labelled points, "
        f"{len(schema.classes)} classes in {schema.label_field!r}\n"
        f"positions in {dataset.units}\npreset {schema.preset}: "
        f"voxels of {' x '.join(map(str, schema.voxel_size))}, crops of "
        f"{ready.run.settings.crop_voxels} voxels; features: {', '.join(schema.features)}",
        flush=True,
    )


def _fit(
    ready: _Prepared, ranks: Ranks, earlier: Run | None, every: int, progress: bool
) -> History:
    model, settings, files = ready.model, ready.run.settings, RunFiles(ready.run, earlier)
    if settings.sync_batch_norm and ranks.group:
        SyncBatchNorm.convert(model, ranks.group)
    score_every = settings.score_every or math.ceil(settings.steps / _SCORINGS)
    with watching(files.note):
        return fit(
            model,
            FusedAdamW(0.0, weight_decay=0.05, bias_correction=True),
            Segmentation(
                ready.dataset, settings, ready.validation, getattr(model, "prepare", None)
            ),
            settings.steps,
            folder=files,
            resume=True,
            dtype=getattr(mx, settings.dtype),
            group=ranks.group,
            seed=settings.seed,
            checkpoint_every=every,
            score_every=score_every if ready.validation else 0,
            progress=progress,
        )


def _score(
    run: Run, model: Any, picture: Path | None, progress: bool
) -> tuple[ConfusionMatrix, str]:
    """Score the validation scans and the held-out points; without either, the training points."""
    settings, schema = run.settings, run.schema
    labeller = Labeller(
        model, schema, units=settings.units, reading=settings.reading, progress=progress
    )
    trained_on, val = _split_scans(settings)
    tally = Tally(schema.class_map, keep_points=picture is not None)
    score_scans(labeller, val, tally)
    if settings.holdout or not val:
        score_scans(labeller, trained_on, tally, holdout=settings.holdout, quiet=True)
    if picture:
        tally.view.draw(picture, schema.classes, dict(schema.class_names), schema.label_field)
    matrix = tally.matrix(schema.classes, dict(schema.class_names))
    return matrix, "held-out" if val or settings.holdout else "training"


def _conclude(
    run: Run, model: Any, history: History, started: float, progress: bool
) -> dict[str, Any]:
    run.save_weights(model)
    pictures.loss_curve(run.folder / pictures.LOSS, history.losses)
    pictures.score_curve(run.folder / pictures.VALIDATION, history.scores)
    matrix, scored = _score(run, model, run.folder / pictures.PREDICTION, progress)
    metrics = {**matrix.report(), "scored": scored, "steps": len(history.losses)}
    has_scores = matrix.counts.any()
    if not has_scores:
        warn(f"there are no scores, since no {scored} point has one of the classes; try `val`")
        metrics |= {"accuracy": None, "miou": None}
    if best := history.best:
        metrics |= {"validation": history.scores, "best_step": best["step"]}
    metrics["seconds"] = time.monotonic() - started
    write_json(run.folder / METRICS, metrics)
    if progress:
        if has_scores:
            print(f"Scores on the {scored} points:\n{matrix}")
        if best and best["step"] != len(history.losses):
            print(
                f"Step {best['step']} scored best on the validation crops; its weights are kept too"
            )
        print(f"The run is in {run.folder}")
    return metrics


def train(
    settings: Settings,
    folder: PathLike,
    *,
    resume: bool = False,
    overwrite: bool = False,
    checkpoint_every: int = CHECKPOINT_EVERY,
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
            held.enter_context(locked(folder))
            earlier = _earlier_run(folder, settings, resume, overwrite)
        earlier = _from_rank_zero(earlier, folder, ranks)
        ready = _prepare(settings, folder, earlier, ranks)
        if progress and not ranks.rank:
            _announce(ready)
        history = _fit(ready, ranks, earlier, checkpoint_every, progress)
        if not ranks.rank:
            metrics = _conclude(ready.run, ready.model.eval(), history, started, progress)
        ranks.wait()
    return metrics
