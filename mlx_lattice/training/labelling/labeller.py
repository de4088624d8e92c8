"""Labels files of any size, through tiles on the disk."""

import bisect
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from lattice_contract import ARTIFACT_GRAPH_FILE
from tqdm import tqdm

from ... import artifact, ops
from ...io import PointCloud
from ...io.chunks import Repeatable
from ...io.storage import PathLike
from ...kernels import Array, warn
from ..loop.checkpoints import WEIGHTS, read_json
from ..runs.run import SCHEMA, Run, load_schema
from ..scans.heights import REACH
from ..scans.problems import about_scan, warn_of_scan
from ..scans.schema import Schema
from ..scans.store import Place, Store
from ..scans.units import parse_units
from .disk_tiles import CONTEXT, Tile, as_cloud, as_records, split_to_fit
from .neighbourhood import Neighbourhood
from .tiles import Model
from .votes import MEMORY, VIEWS, Prediction, Voter

type Labelled = Iterable[tuple[PointCloud, Prediction]]

_POINTS_SHARE = 0.4  # of the memory; the network has the rest
_RESULT = np.dtype([("number", "i8"), ("index", "i4"), ("confidence", "f4")])


def file_checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _open_bundle(folder: Path) -> tuple[Any, Schema, int]:
    """Its program, its schema, and the label of a point that gets none."""
    if not (folder / SCHEMA).is_file():
        raise FileNotFoundError(
            f"{folder} has no {SCHEMA}; make the bundle with mlx-lattice export"
        )
    program = artifact.load_lattice_program(folder)
    with read_json(folder / SCHEMA) as (record, _):
        if record.get("weights_sha256") not in (None, file_checksum(folder / WEIGHTS)):
            raise ValueError(f"{folder / WEIGHTS} is damaged: it does not match its checksum")
    return program, load_schema(folder), record.get("missing", 0)


class _Results:
    """Runs of results on the disk, each sorted by the points' numbers."""

    def __init__(self, folder: Path | None) -> None:
        self._store = Store(folder)
        self._runs: list[tuple[int, int, Place]] = []

    def add(self, numbers: Array, found: Prediction) -> None:
        if len(numbers):
            records = np.empty(len(numbers), _RESULT)
            records["number"], (records["index"], records["confidence"]) = numbers, found
            self._runs.append((numbers[0], numbers[-1], self._store.add(records)))

    def between(self, begin: int, end: int) -> Prediction:
        found = Prediction(np.full(end - begin, -1, np.int32), np.zeros(end - begin, np.float32))
        for place in (place for first, last, place in self._runs if first < end and last >= begin):
            records = self._store[place]
            ends = (bisect.bisect_left(records["number"], number) for number in (begin, end))
            rows = (part := records[slice(*ends)])["number"] - begin
            found.labels[rows], found.confidence[rows] = part["index"], part["confidence"]
        return found


@dataclass(frozen=True)
class Labeller:
    """A model with all that it takes to label files. Memory does not depend on their size.

    Args:
        model: A module or a loaded artifact that keeps its input's rows.
        schema: The one that it was trained with.
        views: The rotations to average.
        overlap: Between tiles, in voxels; by default 32, or two cells of a U-Net's coarsest level.
        missing: The label of a point that has no finite position.
        units: Of the positions, such as ``'ft'``; by default the file's own, or else metres.
        memory: The GB for the points and the network together. Text, PCD, E57, PTX and NumPy files
            are held whole besides.
        reading: Keywords for ``io.read_points``.
        progress: Whether to show a bar.
        training_units: Those that the training scans were said to be in. Unless they are metres, a
            scan of unknown units then gets a warning.
    """

    model: Model
    schema: Schema
    views: int = VIEWS
    memory: float = MEMORY
    overlap: int | None = None
    missing: int = 0
    units: str | None = None
    reading: Mapping[str, Any] = field(default_factory=dict)
    progress: bool = False
    training_units: str | None = None

    def __post_init__(self) -> None:
        self._voter()

    @classmethod
    def open(cls, source: PathLike, *, best: bool = False, **options: Any) -> "Labeller":
        """The model of a run folder, of a bundle from ``export``, or of ``builtin:airborne``.

        Args:
            source: Which of those.
            best: For a run, whether to take the weights that scored best on ``val``.
            options: The other arguments of the class.
        """
        if (Path(source) / ARTIFACT_GRAPH_FILE).exists():
            if best:
                raise ValueError(
                    f"{source} is a bundle, which has one set of weights; --best is for runs"
                )
            program, schema, missing = _open_bundle(Path(source))
            options.setdefault("missing", missing)
            return cls(program, schema, **options)
        run = Run.open(source)
        options.setdefault("missing", run.settings.ignore_label or 0)
        options.setdefault("training_units", run.settings.units)
        return cls(run.model(best=best), run.schema, **options)

    def _voter(self) -> Voter:
        voter = Voter.checked(self.model, self.schema, self.views, self.memory, self.overlap)
        return replace(voter, memory=self.memory * (1 - _POINTS_SHARE))

    def neighbourhood(self, scans: Sequence[Path]) -> Neighbourhood:
        """For ``label``: the ``scans`` that give each other context."""
        return Neighbourhood(scans, self.schema, self.units, self.reading)

    def label(
        self,
        path: PathLike,
        among: Neighbourhood | None = None,
        *,
        scratch: Path | None = None,
        only: Callable[[PointCloud], Array] | None = None,
    ) -> Labelled:
        """Label a scan, and give its chunks in order, each with its ``Prediction``.

        The work is done at once. The result reads the scan again each time that it is gone through.

        Args:
            path: The scan.
            among: From ``neighbourhood``, if the scan is one of several.
            scratch: The folder for the tiles, which take about 130 bytes a point; by default the
                temporary one.
            only: Gives for a chunk the mask of the points to label. The others get ``missing``.
        """
        among, voter, path = among or self.neighbourhood([Path(path)]), self._voter(), Path(path)
        chunks = among.chunks(path)
        intake, root, start = among.intake(path, chunks), Tile(Store(scratch)), 0
        told = self.training_units
        if told and intake.overview.scale is None and (parse_units(told) != 1).any():
            warn(f"a scan is taken to be in metres, but the run was trained with --units {told}")
        margin = (voter.overlap + REACH) * np.array(self.schema.voxel_size[:2])
        for chunk in chunks:
            ready, kept = intake(chunk)
            numbers = np.arange(start, start := start + len(chunk))
            root.add(
                as_records(
                    ready, (np.where(only(chunk), numbers, CONTEXT) if only else numbers)[kept]
                )
            )
        for near in among.context(path, margin) if root.owned else ():
            root.add(as_records(near, np.full(len(near), CONTEXT)))
        # A point has its position and its features several times over, and a row in each view.
        most = max(
            1000,
            int(
                _POINTS_SHARE
                * self.memory
                * 1e9
                / (130 + 14 * len(self.schema.mean) + 4 * self.views)
            ),
        )
        results, names = _Results(scratch), list(ready.fields)
        bar = tqdm(
            total=root.owned,
            desc=path.name,
            unit=" points",
            unit_scale=True,
            leave=False,
            delay=1,
            disable=not self.progress,
        )
        with bar, about_scan(path):
            for tile in split_to_fit(root, most, margin, scratch):
                _label_tile(tile, most, names, voter, intake.origin, results)
                bar.update(tile.owned)
        codes = np.array([*self.schema.classes, self.missing])

        def labelled() -> Iterator[Any]:
            begin = 0
            for chunk in chunks:
                indices, confidence = results.between(begin, begin := begin + len(chunk))
                yield replace(chunk), Prediction(codes[indices], confidence)
            if begin != start:
                raise ValueError(f"{path} changed while it was labelled")

        return Repeatable(labelled)


def _label_tile(
    tile: Tile, most: int, names: list[str], voter: Voter, origin: Array, results: _Results
) -> None:
    """Of a tile that is too dense to cut, a share is labelled, and the rest follow the nearest."""
    records = tile.thinned(most)
    cloud, numbers = as_cloud(records, names), np.array(records["number"])
    del records
    own = numbers != CONTEXT
    found = voter(cloud, origin, own)
    if own.sum() == tile.owned:
        results.add(numbers[own], Prediction(found.labels[own], found.confidence[own]))
        return
    warn_of_scan("it is too dense for --memory, so some points take their neighbour's label")
    known = np.flatnonzero(found.labels >= 0)
    for part in (part[part["number"] != CONTEXT] for part in tile):
        if len(part):
            rows = known[
                np.asarray(ops.nearest_points(cloud.xyz[known], part["xyz"], 1).rows)[:, 0]
            ]
            results.add(part["number"], Prediction(found.labels[rows], found.confidence[rows]))
