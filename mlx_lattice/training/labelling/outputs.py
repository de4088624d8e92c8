"""Writes a scan, or every scan of a folder, again with its predicted labels."""

import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ...io import PointCloud, find_scans, read_chunks, read_points, write_chunks, write_points
from ...io.chunks import Repeatable
from ...io.folders import PREDICTED, is_inside
from ...io.formats import known_suffix
from ...io.storage import PathLike, remove_partial_files
from ...kernels import warn
from .. import pictures
from ..loop.checkpoints import write_json
from ..loop.ranks import Ranks
from ..loop.watchdog import ending_with_neighbours
from ..scans.fields import is_withheld
from .labeller import Labeller
from .neighbourhood import Neighbourhood
from .votes import Prediction

CONFIDENCE = "confidence"


@dataclass(frozen=True)
class LabelledFiles:
    """What ``label_files`` did on this rank.

    Attributes:
        files: Those that it wrote.
        skipped: Those that were there already.
        points: In the files that it wrote.
        unplaced: How many of them have no finite position.
    """

    files: list[Path]
    skipped: list[Path]
    points: int
    unplaced: int


def _is_displaced(field: str, written: Path) -> bool:
    """Whether a LAS file keeps a standard field's values in extra bytes."""
    if written.suffix.lower() not in (".las", ".laz"):
        return False
    return f"extra_{field}" in read_points(written).header.point_format.extra_dimension_names


@dataclass(frozen=True)
class _Writer:
    labeller: Labeller
    field: str
    confidence: bool

    def _filled(self, chunk: PointCloud, found: Prediction) -> PointCloud:
        codes = [*self.labeller.schema.classes, self.labeller.missing]
        kind = np.result_type(*(np.min_scalar_type(code) for code in (min(codes), max(codes))))
        name = chunk.field_name(self.field) or self.field
        labels = found.labels.astype(kind)
        if name in chunk.fields and self.labeller.schema.version > 1 and "withheld" in chunk:
            labels = np.where(is_withheld(chunk), chunk.fields[name], labels)
        chunk.fields[name] = labels
        if self.confidence:
            name = f"{self.field}_{CONFIDENCE}" if CONFIDENCE in chunk else CONFIDENCE
            if name != CONFIDENCE:
                warn(f"a scan has its own {CONFIDENCE!r}, so the labels' goes into {name!r}")
            chunk.fields[name] = found.confidence
        return chunk

    def rehearse(self, scan: Path, out: Path, among: Neighbourhood, whole: bool) -> None:
        """Write a few points with every class, so that what the format cannot hold shows now."""
        chunks = among.chunks(scan) if whole else read_chunks(scan, 100, **self.labeller.reading)
        first = next(iter(chunks))
        codes = np.array([*self.labeller.schema.classes, self.labeller.missing])
        rows = np.resize(
            np.r_[np.flatnonzero(~first.finite)[:1], np.arange(len(first))], len(codes)
        )
        some = first.select(rows if len(first) else rows[:0])
        found = Prediction(codes[: len(some)], np.full(len(some), 1 / 3, np.float32))
        out.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryFile(dir=out.parent),
            tempfile.TemporaryDirectory() as folder,
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                write_points(trial := Path(folder) / out.name, self._filled(some, found))
            except ValueError as error:
                cause = str(error).replace(str(trial), str(out))
                sweep = out.suffix.lower() == ".bin" and f"cannot hold {self.field};" in cause
                raise ValueError(cause + (", or --label-field label" if sweep else "")) from None
            displaced = _is_displaced(self.field, trial)
        if displaced:
            warn(f"the labels do not fit LAS's {self.field}, so they go into extra_{self.field}")

    def write(self, scan: Path, out: Path, among: Neighbourhood, view: Any) -> tuple[int, int]:
        labelled, counts = self.labeller.label(scan, among, scratch=out.parent), [0, 0]

        def chunks() -> Iterator[PointCloud]:
            counts[:] = 0, 0
            for chunk, found in labelled:
                counts[:] = counts[0] + len(chunk), counts[1] + int((~chunk.finite).sum())
                yield self._filled(chunk, found)

        write_chunks(out, Repeatable(chunks))
        for chunk, found in labelled if view is not None else ():
            view.add(chunk.xyz[chunk.finite], found.labels[chunk.finite])
        return counts[0], counts[1]


def _plan(source: Path, out: Path, suffix: str | None) -> dict[Path, Path]:
    """For each scan of a folder, the file of the same name in ``out``. None may replace a scan."""
    if out.is_file() or out.resolve() == source.resolve():
        raise ValueError(f"for the folder {source}, the output must be another folder")
    scans, inner = find_scans(source), is_inside(out, source)
    if inner and (taken := [scan for scan in scans if is_inside(scan, out)]):
        raise ValueError(
            f"the output {out} holds {taken[0]}, which is one of the scans; choose another folder"
        )
    by_target: dict[Path, Path] = {}
    originals = {scan.resolve() for scan in scans}
    for scan in scans:
        target = out / scan.relative_to(source)
        if scan.is_dir():
            target = target.with_name(target.name + (suffix or ".ply"))
        known_suffix(target := target.with_suffix(suffix or target.suffix))
        if target.resolve() in originals or (not inner and is_inside(target, source)):
            raise ValueError(
                f"{scan} would be written to {target}, among the scans; choose another folder"
            )
        if (other := by_target.setdefault(target, scan)) != scan:
            raise ValueError(f"{other} and {scan} would be written to the same name, {target}")
    if inner:
        out.mkdir(parents=True, exist_ok=True)
        write_json(out / PREDICTED, {})
    return {scan: target for target, scan in by_target.items()}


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

    A withheld point keeps the label that it had. Each file appears only once it is whole.

    Args:
        labeller: The model.
        source: A scan, or a folder of them. Airborne tiles give each other context at their edges.
        out: The file, or the folder, to write. The tiles on the disk lie beside it meanwhile.
        field: For the labels; by default the one that the model was trained on.
        confidence: Whether to add the float32 field ``confidence``, from 0 to 1. If a scan has
            one of its own, the name starts with that of the labels' field.
        suffix: For a folder, the format to write, such as ``'.laz'``; by default each scan's own.
        overwrite: Whether to write again the files that exist, which are otherwise skipped.
        picture: A PNG file to draw the labels in, from above.
        group: An ``mx.distributed`` group, whose ranks share the files.
    """
    source, out, ranks = Path(source), Path(out), Ranks(group)
    single = not source.is_dir() or find_scans(source) == [source]
    suffix = suffix and f".{suffix.lstrip('.')}"
    if single and suffix and suffix.lower() != out.suffix.lower():
        raise ValueError(f"the format of one file follows its name, and {out} is no {suffix}")
    plan = {source: out} if single else _plan(source, out, suffix)
    writer = _Writer(labeller, (field or labeller.schema.label_field).lower(), confidence)
    among, view = labeller.neighbourhood(list(plan)), pictures.View() if picture else None
    own = list(plan.items())[ranks.rank :: ranks.size]
    todo = [(scan, target) for scan, target in own if overwrite or not target.exists()]
    counts = np.zeros(2, np.int64)
    with ending_with_neighbours(ranks):
        for scan, target in todo:
            writer.rehearse(scan, target, among, single)
            remove_partial_files(target.parent, target.name)
            remove_partial_files(target.parent, target.with_suffix(".label").name)
        for scan, target in tqdm(
            todo, "files", unit="file", disable=single or not labeller.progress
        ):
            counts += writer.write(scan, target, among, view)
        if picture and len(todo) < len(plan) and not ranks.rank:
            warn(f"{picture} can show only the {len(todo)} file(s) that this process labelled now")
        if picture and view and not ranks.rank:
            schema = labeller.schema
            view.draw(Path(picture), schema.classes, dict(schema.class_names), schema.label_field)
        ranks.wait()
    written = [target for _, target in todo]
    skipped = sorted({target for _, target in own} - set(written))
    return LabelledFiles(written, skipped, *counts.tolist())
