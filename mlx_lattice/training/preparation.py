"""All that comes before a run's first step, where every mistake should show."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from ..io import find_scans
from ..kernels import warn
from .loop.checkpoints import CHECKPOINT, WEIGHTS
from .loop.ranks import Ranks
from .runs.networks import build_network, inherit, segmenter_name
from .runs.run import CONFIG, Run
from .runs.run_files import RUN_FILES, finish_replacing
from .runs.settings import Settings, named_classes
from .scans.schema import Schema, schema_from
from .segmentation.dataset import ScanDataset

_NETWORK = ("model", "model_config", "widths", "depth")
_FREE_ON_RESUME = ("scans", "val", "steps", "score_every")


@dataclass(frozen=True)
class Prepared:
    run: Run
    model: Any
    dataset: ScanDataset
    validation: ScanDataset | None


def earlier_run(folder: Path, resume: bool, overwrite: bool) -> Run | None:
    """The run to resume, if any. The folder is held."""
    finish_replacing(folder)
    earlier = Run.open(folder) if resume and (folder / CONFIG).exists() else None
    if not (earlier or overwrite) and (held := [n for n in RUN_FILES if (folder / n).exists()]):
        what = "a run" if CONFIG in held else f"a run's {held[0]}"
        raise FileExistsError(f"{folder} holds {what}; pass --resume, --overwrite or another --out")
    if earlier and (folder / WEIGHTS).exists() and not (folder / CHECKPOINT).exists():
        raise ValueError(f"the run in {folder} is finished, and has no checkpoint to resume from")
    return earlier


def split_scans(settings: Settings) -> tuple[list[Path], list[Path]]:
    """Those to train on and those to score whole. If all are to be scored, all are trained on."""
    scans, val = find_scans(settings.scans), find_scans(settings.val)
    scored, named = ({path.resolve() for path in paths} for paths in (val, scans))
    if named <= scored:
        return scans, [path for path in val if path.resolve() not in named]
    return [path for path in scans if path.resolve() not in scored], val


def _with_network_of(settings: Settings, start: Run) -> Settings:
    """Fine-tuning keeps the network and its input. Asking for another is a mistake."""
    usual, kept = Settings(()), {name: getattr(start.settings, name) for name in _NETWORK}
    fixed = kept | {
        name: getattr(start.schema, name) for name in ("features", "voxel_size", "preset")
    }
    for name, value in fixed.items():
        if getattr(settings, name) not in (value, getattr(usual, name)):
            raise ValueError(f"cannot start from {settings.init} with other {name}: it has {value}")
    return replace(settings, **kept)


def _check_resumable(was: Settings, now: Settings) -> None:
    for name in (field.name for field in fields(Settings) if field.name not in _FREE_ON_RESUME):
        inherited = (
            was.init and name in _NETWORK and getattr(now, name) == getattr(Settings(()), name)
        )
        if getattr(was, name) != getattr(now, name) and not inherited:
            raise ValueError(
                f"cannot resume with {name}={getattr(now, name)}: the run has {getattr(was, name)}"
            )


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
        raise ValueError(f"--val: {error}") from None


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


def prepare(settings: Settings, folder: Path, earlier: Run | None, ranks: Ranks) -> Prepared:
    """``earlier`` is the run that rank 0 resumes."""
    settings = replace(settings, model=segmenter_name(settings.model))
    start = Run.open(settings.init) if settings.init and not earlier else None
    weights = dict(tree_flatten(start.model().parameters())) if start else {}
    if earlier:
        _check_resumable(earlier.settings, settings)
        settings = replace(
            earlier.settings, **{name: getattr(settings, name) for name in _FREE_ON_RESUME}
        )
    elif start:
        settings = _with_network_of(settings, start)
    ranks.agree({k: v for k, v in asdict(settings).items() if k not in ("scans", "val", "init")})
    build_network(settings, 1, 2)
    scans, val = split_scans(settings)
    if len(val) < len(find_scans(settings.val)):
        warn("every training scan is also in --val; they are trained on")
    base = earlier or start
    dataset = _dataset(settings, scans, base.schema if base else None)
    if earlier:
        _check_same_scans(earlier, dataset)
    schema = earlier.schema if earlier else dataset.schema
    if start and not settings.classes and (new := set(schema.classes) - set(start.schema.classes)):
        warn(f"the labels {sorted(new)} become new classes; --classes names those to learn")
    if not earlier:
        names = named_classes(settings.class_names, schema.classes)
        schema = replace(
            schema,
            class_names=names
            or (schema.class_names if start and start.schema.classes == schema.classes else ()),
        )
    dataset.schema = schema = _agreed(schema, ranks)
    run = replace(earlier, settings=settings) if earlier else Run(folder, settings, schema)
    if start:
        run = replace(run, scans_mean=tuple(dataset.measured_mean.tolist()))
    mx.random.seed(settings.seed)
    model = run.new_model()
    if start:
        wider = build_network(settings, len(schema.mean), len(schema.classes) + 1)
        inherit(model, wider, weights, start.schema.classes, schema.classes)
    return Prepared(run, model, dataset, None if ranks.rank else _validation(settings, val, schema))
