"""Writes a scan, or every scan of a folder, again with its predicted labels."""

import secrets
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mlx.nn import Module
from mlx.utils import tree_flatten
from msgspec import structs

from ...artifact import LatticeProgram
from ...clouds.description import Model
from ...clouds.fields import is_label_name, is_withheld
from ...clouds.roles import plain
from ...io import PointCloud, read_chunks, read_points, write_chunks, write_points
from ...io.chunks import Repeatable
from ...io.formats import files_of
from ...io.problems import Loss
from ...io.targets import targets_in
from ...kernels import Array, warn
from ...storage.files import PathLike, identity
from ...storage.provenance import Provenance
from ...storage.records import checksum
from .. import pictures
from ..loop.ranks import Ranks, ending_with_neighbours
from ..scans.sensors import SENSORS
from ..scans.survey import CHUNK, Group
from ..stages import Stages
from .labeller import Labelled, Labeller, label_survey
from .votes import Prediction

CONFIDENCE = "confidence"
_MEASURED = {*map(plain, SENSORS), "gpstime", "scanangle", "scananglerank"}


@dataclass
class LabelledFiles:
    """What ``label_files`` did on this rank.

    Attributes:
        files: The files that it wrote.
        skipped: The files that were finished already.
        points: The number of points in the files that it wrote.
        unplaced: How many of them have no finite position.
        classes: How many of them have each label.
        kept: How many of them kept a class that the model did not give.
        units: How many of the files were read in each unit, with where that came from.
        seconds: The time for which each stage was busy, and the network was ``'waiting'``.
    """

    files: list[Path]
    skipped: list[Path]
    points: int
    unplaced: int
    classes: Counter[int] = field(default_factory=Counter)
    kept: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    units: Counter[str] = field(default_factory=Counter)


class FailedScans(ValueError):
    """Some scans of a folder could not be labelled. All the others were.

    Attributes:
        errors: The error of each scan that failed.
        done: The ``LabelledFiles`` of the others.
    """

    errors: dict[Path, Exception]
    done: LabelledFiles


def _identity_of(model: Any) -> tuple[str, str]:
    """Its structure, and the checksum of its weights. Nothing tells what a function computes."""
    if isinstance(model, Module):
        return repr(model), checksum(dict(tree_flatten(model.parameters())))
    if isinstance(model, LatticeProgram):
        return repr(model.plan), checksum(model.weights)
    return secrets.token_hex(), ""


@dataclass(frozen=True)
class _Writer:
    labeller: Labeller
    name: str
    confidence: bool
    records: Provenance | None
    view: pictures.View | None
    done: LabelledFiles
    model: Model

    def _keeps_class(self, earlier: Array) -> Array:
        """The points whose class the model cannot give. 0, and in LAS 1, stand for none."""
        schema = self.labeller.schema
        holds_classes = is_label_name(self.name) or self.name == schema.label_field
        if self.labeller.relabel or not holds_classes:
            return np.zeros(len(earlier), bool)
        replaced = [*schema.classes, *dict(schema.class_map), self.labeller.missing]
        unclassified = 1 if plain(self.name) == "classification" else 0
        return np.asarray((earlier > unclassified) & ~np.isin(earlier, replaced))

    def _confidence_field(self, chunk: PointCloud) -> str:
        """Empty if there is none to fill. That of the labels which are replaced is filled anew."""
        earlier = chunk.description.model
        if earlier and earlier.label_field == self.name and earlier.confidence_field in chunk:
            return earlier.confidence_field
        if not self.confidence:
            return ""
        if CONFIDENCE not in chunk:
            return CONFIDENCE
        name = f"{self.name}_{CONFIDENCE}"
        if name in chunk:
            raise ValueError(f"the confidence would replace its {name!r}; name another `field`")
        warn(f"a scan has its own {CONFIDENCE!r}, so the labels' goes into {name!r}")
        return name

    def _fill(self, chunk: PointCloud, found: Prediction) -> tuple[Array, Array]:
        """Put the labels in the chunk. Returns them, and the mask of those that stayed."""
        codes = [*self.labeller.schema.classes, self.labeller.missing]
        kind = np.result_type(*(np.min_scalar_type(code) for code in (min(codes), max(codes))))
        name = chunk.field_name(self.name) or self.name
        labels, is_kept = found.labels.astype(kind), np.zeros(len(chunk), bool)
        earlier = chunk.fields.get(name)
        if earlier is not None and earlier.ndim == 1 and earlier.dtype.kind in "iuf":
            is_kept = self._keeps_class(earlier)
            if self.labeller.schema.recipe.reads_meanings:
                is_kept |= is_withheld(chunk)
            labels = np.where(is_kept, earlier, labels)
        chunk.fields[name] = labels
        confidence_field = self._confidence_field(chunk)
        if confidence_field:
            chunk.fields[confidence_field] = np.where(is_kept, np.float32(0), found.confidence)
        model = structs.replace(self.model, confidence_field=confidence_field)
        chunk.description = replace(chunk.description, model=model)
        return labels, is_kept

    def rehearse(self, scan: Path, first: PointCloud, out: Path) -> None:
        """Write a few points with every class, so that what the format cannot hold shows now."""
        codes = np.array([*self.labeller.schema.classes, self.labeller.missing])
        rows = np.r_[np.flatnonzero(~first.finite)[:1], np.arange(len(first))]
        some = first.select(np.resize(rows, max(len(codes), 100)) if len(first) else rows)
        if some.description.unread and identity(out) == identity(scan):
            raise ValueError(f"{out} would lose its {', '.join(some.description.unread)}")
        with (
            tempfile.TemporaryFile(dir=out.parent),
            tempfile.TemporaryDirectory() as folder,
            warnings.catch_warnings(action="ignore"),
        ):
            trial, sure = Path(folder) / out.name, np.full(len(some), 1 / 3, np.float32)
            self._fill(some, Prediction(np.resize(codes, len(some)), sure))
            try:
                write_points(trial, some)
            except Loss as loss:
                lacks_labels = self.name in loss.fields and out.suffix.lower() == ".bin"
                hint = "use `field='label'`" if lacks_labels else "write another format"
                raise ValueError(f"{loss.cause.replace(str(trial), str(out))}; {hint}") from None
            except ValueError as error:
                raise ValueError(str(error).replace(str(trial), str(out))) from None
            if out.suffix.lower() in (".las", ".laz") and f"extra_{self.name}" in read_points(
                trial
            ):
                raise ValueError(
                    f"the labels do not fit LAS's {self.name}, where other tools would find none; "
                    "name another `field`"
                )

    def write(self, out: Path, labelled: Labelled, stages: Stages, scan: Path) -> None:
        classes, counts, units = Counter[int](), Counter[str](), list[str]()

        def chunks() -> Iterator[PointCloud]:
            classes.clear()
            counts.clear()
            for chunk, found in stages.while_running(labelled):
                if not units:
                    recipe = self.labeller.schema.recipe
                    units.append(recipe.units_in_words(chunk, self.labeller.units))
                labels, is_kept = self._fill(chunk, found)
                codes, sizes = np.unique_counts(labels[np.isfinite(labels)])
                classes.update(dict(zip(map(int, codes), sizes.tolist())))
                unplaced = int(np.count_nonzero(~chunk.finite))
                counts.update(points=len(chunk), unplaced=unplaced, kept=int(is_kept.sum()))
                yield chunk

        if self.records:
            self.records.write(scan, out, is_written=False)
        write_chunks(out, Repeatable(chunks))
        if self.records:
            self.records.write(scan, out, is_written=True)
        for chunk, found in labelled if self.view is not None else ():
            assert self.view is not None
            self.view.add(chunk.xyz[chunk.finite], found.labels[chunk.finite])
        self.done.files.append(out)
        self.done.units.update(units)
        self.done.classes += classes
        self.done.points += counts["points"]
        self.done.unplaced += counts["unplaced"]
        self.done.kept += counts["kept"]


def label_files(
    labeller: Labeller,
    source: PathLike,
    out: PathLike,
    *,
    field: str | None = None,
    confidence: bool = False,
    suffix: str | None = None,
    overwrite: bool = False,
    picture: PathLike | None = None,
    group: Any = None,
) -> LabelledFiles:
    """Write scans again with a label for every point. Their order and other fields are kept.

    A point keeps its label if it is withheld, or if the model cannot give that class and the
    labeller does not ``relabel``. Each file appears only once it is whole. The scans of a folder
    that cannot be labelled are raised as ``FailedScans``, once the others are done.

    Args:
        labeller: The model.
        source: A scan, or a folder of them. Airborne tiles give each other context at their edges.
        out: The file, or the folder, to write. The points lie on the disk beside it meanwhile.
        field: The field for the labels; by default the one that the model was trained on.
        confidence: Whether to add the float32 field ``confidence``, from 0 to 1. If a scan has
            one of its own, the name starts with that of the labels' field. One that an earlier
            call added for the same field is always filled anew, if the format records that.
        suffix: For a folder, the format to write, such as ``'.laz'``; by default each scan's own.
        overwrite: Whether to replace any file that exists. Otherwise one that was made from the
            same scan, model and options is skipped, another of ours is made again, and any other
            is a FileExistsError.
        picture: A PNG file to draw the labels in, from above.
        group: An ``mx.distributed`` group, whose ranks share the files.
    """
    source, out, ranks = Path(source), Path(out), Ranks(group)
    targets = targets_in(source, out, suffix)
    is_folder = source not in targets
    name = (field or labeller.schema.label_field).lower()
    if plain(name) in _MEASURED and name != labeller.schema.label_field:
        raise ValueError(f"the labels would replace the scan's {name}; name another `field`")
    records, (structure, weights) = None, _identity_of(labeller.model)
    if is_folder or not overwrite:
        way = vars(labeller) | {"model": (structure, weights), "progress": None, "name": None}
        records = Provenance([way, name, confidence], files_of)
    view, done = pictures.View() if picture else None, LabelledFiles([], [], 0, 0)
    copied = () if labeller.relabel else labeller.schema.noise_classes
    model = Model(labeller.name, weights, labeller.schema.classes, name, copied=copied)
    writer = _Writer(labeller, name, confidence, records, view, done, model)
    survey = labeller.neighbourhood(list(targets))
    survey.scratch = out if is_folder else out.parent
    survey.failures = {} if is_folder else None
    survey.scratch.mkdir(parents=True, exist_ok=True)
    todo: set[Path] = set()

    def first_chunk(scan: Path) -> PointCloud:
        if records:
            records.recipe(scan)
        return next(iter(read_chunks(scan, 100 if is_folder else CHUNK, **labeller.reading)))

    def unfinished(margin: float) -> list[Group]:
        """This rank's groups. They are the same whatever is finished, and so are the labels."""
        groups = survey.groups(margin)[ranks.rank :: ranks.size]
        for scan in (scan for own in groups for scan in own.members):
            target = targets[scan]
            if records and not overwrite and records.is_finished(scan, target):
                done.skipped.append(target)
            elif (first := survey.attempt(scan, first_chunk)) is not None:
                target.parent.mkdir(parents=True, exist_ok=True)
                writer.rehearse(scan, first, target)
                todo.add(scan)
        return [own for own in groups if todo.intersection(own.members)]

    def write(scan: Path, labelled: Labelled) -> None:
        survey.attempt(scan, partial(writer.write, targets[scan], labelled, stages))

    with ending_with_neighbours(ranks):
        with Stages() as stages:
            for scan, labelled in label_survey(labeller, survey, stages, unfinished):
                if scan in todo:
                    stages.behind("write", partial(write, scan, labelled))
            stages.finish("write")
        if picture and len(todo) < len(targets) and not ranks.rank:
            warn(f"{picture} can show only the {len(todo)} file(s) that this process labelled now")
        if picture and view and not ranks.rank:
            schema = labeller.schema
            view.draw(Path(picture), schema.classes, dict(schema.class_names), schema.label_field)
        ranks.wait()
    done.files.sort()
    done.skipped.sort()
    done.seconds = dict(stages.seconds)
    if survey.failures:
        listed = "; ".join(str(survey.failures[scan]) for scan in sorted(survey.failures))
        error = FailedScans(f"{len(survey.failures)} of {len(targets)} scans failed: {listed}")
        error.errors, error.done = survey.failures, done
        raise error
    return done
