"""Random crops from any number of scans, in the memory that one scan takes."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...clouds.fields import default_label_field, field_of, labels_of, refuse_labels_as_feature
from ...clouds.roles import plain
from ...core.points import Vector, float_triple
from ...core.types import as_tuple, choice
from ...io import PointCloud, find_scans, read_points
from ...io.chunks import pieces
from ...io.problems import naming
from ...kernels import Array, warn
from ...storage.files import PathLike
from ..metrics import class_indices, holdout_line, mapped
from ..runs.settings import LabelPairs, pairs
from ..scans import presets
from ..scans.fields import PassedOver
from ..scans.intake import HEIGHT, Intake, standardize
from ..scans.overview import Overview, usable_points
from ..scans.schema import NEWEST, RECIPES, Recipe, Schema
from ..scans.sensors import SENSORS, UNLIMITED, Calibration, usual_range, within
from .batches import Sample
from .crops import Crops, trimmed

MAX_CLASSES = 1024


class _Scan(NamedTuple):
    cloud: PointCloud
    overview: Overview


@dataclass
class _Reader:
    """Reads labelled scans. Those that were ``named`` must have labels, unlike a folder's."""

    named: Set[Path]
    label_field: str | None
    holdout: float
    recipe: Recipe
    units: str | None
    reading: Mapping[str, Any]
    fewest_points: int
    passed: PassedOver = field(default_factory=PassedOver)

    def read(self, path: Path) -> _Scan | None:
        """Its usable points that are not held out, if there are enough and they have labels."""
        cloud = read_points(path, **self.reading)
        kept = usable_points(cloud, self.recipe)
        if self.holdout:
            kept &= cloud.xyz[:, 0] <= holdout_line([cloud], self.holdout)
        cloud = cloud if kept.all() else cloud.select(kept)
        if len(cloud) < self.fewest_points:
            self.passed.add(path, "too few points")
            return None
        passed = PassedOver() if path in self.named else self.passed
        if passed.label_field(path, cloud, self.label_field):
            with naming(path):
                return _Scan(cloud, Overview.of(path, pieces(cloud), self.recipe, self.units))
        if path in self.named and passed.first_error:
            raise passed.first_error
        return None

    def sample_of(self, scans: list[Path]) -> tuple[list[Overview], _Scan]:
        """Overviews of a few usable scans, and the last of those whole."""
        sampled, last = list[Overview](), None
        for path in presets.spread_out(scans):
            if len(sampled) < presets.SAMPLED_SCANS and (scan := self.read(path)):
                scan.overview.spacing  # noqa: B018  # which frees the points that it needs
                sampled.append(scan.overview)
                last = scan
        if last:
            return sampled, last
        if self.fewest_points > 1:
            self.fewest_points, self.passed = 1, PassedOver()
            return self.sample_of(scans)
        raise self.passed.first_error or ValueError("the scans hold no finite point to learn from")


def _chosen_schema(
    sampled: list[Overview],
    label_field: str,
    features: Sequence[str] | None,
    voxel_size: Vector | None,
    preset: str | None,
) -> Schema:
    """One without classes or statistics."""
    preset = choice(preset or presets.usual_kind(sampled), presets.PRESETS, "preset")
    names = list(
        dict.fromkeys(name.lower() for name in features or presets.usual_features(sampled))
    )
    refuse_labels_as_feature(sampled[0].sample, label_field, names)
    names = presets.without_palettes(names, [each.sample for each in sampled], label_field)
    spacing = presets.usual_spacing(sampled)
    size = presets.PRESETS[preset].voxel_size(spacing) if voxel_size is None else voxel_size
    size = float_triple(size, "voxel_size")
    return Schema(label_field, (), tuple(names), (), (), size, spacing, NEWEST, preset)


def _limits(column_names: list[str], sampled: list[Overview]) -> tuple[tuple[float, float], ...]:
    """Sensor fields have their curves, and heights have no marks."""
    limits = {}
    for name in set(column_names) - {HEIGHT}:
        having = [each.sample[name].ravel() for each in sampled if name in each.sample]
        if having and plain(name) not in SENSORS:
            limits[name] = usual_range(np.concatenate(having))
    return tuple(limits.get(name, UNLIMITED) for name in column_names)


class ScanDataset:
    """Labelled scans, kept as features in a temporary file, from which crops are drawn.

    What is not given is chosen from a sample of the scans. Points that are withheld or have no
    position are dropped. So are slivers, and in a folder the scans without labels, with a warning.

    Args:
        paths: Files and folders.
        label_field: The field with the labels; by default one such as ``classification``.
        features: Fields, and the computed ``'height'``.
        classes: The labels to learn; by default all that are not negative.
        ignore_label: A label that is no class.
        voxel_size: One edge or three, in metres.
        holdout: The share of each scan, at its far end along x, that is dropped unseen.
        preset: ``'airborne'``, ``'indoor'`` or ``'driving'``.
        units: The unit of the positions, such as ``'ft'``, or ``'ft,m'`` where z differs. By
            default the file's own, or else metres.
        class_map: For some labels, the label that they count as.
        reading: Keywords for ``io.read_points``.
        like: A schema whose features, statistics and voxels to keep, as for validation scans. Its
            label field, classes and class map are the defaults too.
        optional: The files among ``paths`` that may lack labels, as any in a folder may.
        any_density: Whether the scans differ in density on purpose. No spacing is then refused,
            all but small scans are drawn equally often, and crops have about equally many voxels.
        label_sets: For some labels that are no class, the classes that such a point may be of. In a
            ``Sample`` they are numbered after the classes.

    Attributes:
        schema: What was chosen and measured.
        class_counts: The number of points of each class.
        measured_mean: The mean of each input channel in these scans, whatever ``like`` says.
        column_names: The feature that each input channel belongs to.
        label_sets: As given.
        units: The unit of the first scan, and where that came from.
    """

    def __init__(
        self,
        paths: PathLike | Sequence[PathLike],
        *,
        label_field: str | None = None,
        features: Sequence[str] | None = None,
        classes: Sequence[int] | None = None,
        ignore_label: int | None = None,
        voxel_size: Vector | None = None,
        holdout: float = 0.0,
        preset: str | None = None,
        units: str | None = None,
        class_map: LabelPairs[int] = (),
        reading: Mapping[str, Any] | None = None,
        like: Schema | None = None,
        optional: Sequence[Path] = (),
        any_density: bool = False,
        label_sets: Mapping[int, Sequence[int]] | None = None,
    ) -> None:
        if not 0 <= holdout < 1:
            raise ValueError(f"holdout must be at least 0 and below 1, got {holdout}")
        scans, recipe = find_scans(paths), like.recipe if like else RECIPES[NEWEST]
        if like:
            label_field = label_field or like.label_field or None
            class_map = class_map or like.class_map
            classes = like.classes if classes is None else classes
        named = set(map(Path, as_tuple(paths))) - set(optional)
        reader = _Reader(
            named, label_field, holdout, recipe, units, reading or {}, recipe.fewest_points
        )
        sampled, last = reader.sample_of(scans)
        label_field = (label_field or default_label_field(sampled[0].sample)).lower()
        self.schema = replace(
            like or _chosen_schema(sampled, label_field, as_tuple(features), voxel_size, preset),
            label_field=label_field,
            classes=as_tuple(classes) or (),
            class_map=pairs(class_map, int, "class_map"),
            any_density=any_density or bool(like and like.any_density),
            training_units=units or (like.training_units if like else None),
        )
        if plain(label_field) != "classification" and self.schema.noise_classes:  # they are LAS's
            self.schema = replace(self.schema, noise_classes=(), class_names=())
        self.units = self.schema.recipe.units_in_words(sampled[0].sample, units)
        self.label_sets = dict(label_sets or {})
        self._crops = Crops(self.schema.voxel_size, self.schema.any_density)
        self._counts = Counter[int]()
        self._moments: Array | int = 0
        self.column_names: list[str] = []
        calibration = Calibration(self.schema.features, sampled)
        required = [name for name in as_tuple(features) or () if plain(name) in SENSORS]
        for path in scans:
            if scan := last if path == last.overview.path else reader.read(path):
                with naming(path):
                    for name in required:
                        field_of(scan.cloud, name)
                    self._add(scan, calibration, ignore_label, sampled, units)
        if not self._counts:
            raise ValueError("the scans hold no finite point with one of the classes to learn")
        reader.passed.warn()
        self._finish(self.schema, ignore_label, keep=bool(like and like.mean))

    def _add(
        self,
        scan: _Scan,
        calibration: Calibration,
        ignore_label: int | None,
        sampled: list[Overview],
        units: str | None,
    ) -> None:
        (cloud, overview), schema = scan, self.schema
        kept = usable_points(cloud, schema.recipe, schema.preset)
        if not kept.all():
            cloud = cloud.select(kept)
            overview = Overview.of(overview.path, [cloud], schema.recipe, units)
        refuse_labels_as_feature(cloud, schema.label_field, schema.features)
        stored = labels_of(cloud, schema.label_field)
        labels = mapped(stored, schema.class_map)
        scored = np.isin(labels, schema.classes) if schema.classes else labels >= 0
        scored = (scored | np.isin(labels, list(self.label_sets))) & (labels != ignore_label)
        if plain(schema.label_field) == "classification" and not schema.classes:
            unclassified = (stored == 0) & (labels == 0)
            is_raw = schema.recipe.skips_raw_scans and scored.any() and unclassified.all()
            if is_raw:
                warn(f"passed over {overview.path}: its points are all 0, never classified")
            if is_raw or schema.noise_classes:  # a model that has those follows LAS
                scored &= ~unclassified
        if not scored.any():
            return
        intake = Intake.checked(schema, overview, calibration)
        self.column_names = self.column_names or intake.column_names
        if intake.column_names != self.column_names:
            raise ValueError("its features have another number of values than the other scans'")
        if schema.recipe.reads_meanings and not schema.limits:
            self.schema = schema = replace(schema, limits=_limits(self.column_names, sampled))
        xyz, values = intake.of_scan(cloud, overview, schema)
        self._crops.add(xyz, values, labels, scored)
        codes, counts = np.unique(labels[scored], return_counts=True)
        self._counts.update(dict(zip(codes.tolist(), counts.tolist())))
        real = np.isfinite(values)
        if schema.limits:
            real &= within(values, np.transpose(schema.limits))
        columns = (column[rows].astype(np.float64) for column, rows in zip(values.T, real.T))
        self._moments += np.array([[len(v), v.sum(), (v * v).sum()] for v in columns]).T

    def _finish(self, draft: Schema, ignore_label: int | None, keep: bool) -> None:
        noise = set(draft.noise_classes) - dict(draft.class_map).keys()
        found = sorted(self._counts.keys() - self.label_sets.keys() | noise)
        codes = [code for code in dict.fromkeys(draft.classes or found) if code != ignore_label]
        for label, allowed in self.label_sets.items():
            if label in codes or not allowed or not set(allowed) <= set(codes):
                raise ValueError(
                    f"label_sets must give some of the classes {codes} for a label that is none of "
                    f"them, got {label}: {allowed}"
                )
        if not draft.classes and len(self._counts) == 1:
            raise ValueError(
                f"expected from 2 to {MAX_CLASSES} classes, but the only label to learn in "
                f"{draft.label_field!r} is {min(self._counts)}; are the scans classified? "
                "`classes` names the labels to learn"
            )
        if not 2 <= len(codes) <= MAX_CLASSES:
            raise ValueError(
                f"expected from 2 to {MAX_CLASSES} classes, but {draft.label_field!r} gives "
                f"{len(codes)}"
            )
        seen, total, squares = np.asarray(self._moments)
        mean = total / np.maximum(seen, 1)
        deviation = np.sqrt(np.maximum(squares / np.maximum(seen, 1) - mean**2, 0))
        deviation[deviation <= 1e-6 * np.abs(mean)] = 1
        self.schema = replace(draft, classes=tuple(codes))
        self.measured_mean, self.class_counts = mean, [self._counts[code] for code in codes]
        if not keep:
            statistics = {"mean": tuple(mean.tolist()), "deviation": tuple(deviation.tolist())}
            self.schema = replace(self.schema, **statistics)  # type: ignore[arg-type]
            if absent := [code for code in codes if not self._counts[code]]:
                warn(f"no training point has the label {str(absent)[1:-1]}")

    def __len__(self) -> int:
        """The number of scans that have a labelled point."""
        return len(self._crops)

    def radius_for(self, voxels: int) -> float:
        """The radius of a crop that holds about this many ``voxels``, on average over the area."""
        return self._crops.radius_for(voxels)

    def sample(
        self,
        rng: np.random.Generator,
        radius: float,
        *,
        voxels: int | None = None,
    ) -> Sample:
        """An upright cylinder with standardized features, around a labelled point drawn at random.

        Args:
            rng: What draws the point.
            radius: The cylinder's radius. With ``any_density``, that in a scan of average density.
            voxels: If given, the cylinder is narrowed until it holds about this many at most.
        """
        inside, schema = self._crops.sample(rng, radius), self.schema
        inside = trimmed(inside, schema.voxel_size, voxels) if voxels else inside
        return Sample(
            inside.xyz + rng.random(3) * schema.voxel_size,  # or the centre always sits on a corner
            standardize(inside.features, schema),
            class_indices(inside.labels, [*schema.classes, *self.label_sets]),
        )
