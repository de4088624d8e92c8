"""Random crops from any number of scans, in the memory that one scan takes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...core.points import Vector, float_triple
from ...core.types import choice
from ...io import PointCloud, find_scans
from ...io.storage import PathLike
from ...kernels import Array, warn
from ..metrics import class_indices, mapped
from ..runs.settings import as_tuple, pairs
from ..scans import defaults
from ..scans.fields import default_label_field, field_of, labels_of, plain, refuse_labels_as_feature
from ..scans.intake import HEIGHT, column_names, feature_fields, point_features, standardize
from ..scans.overview import Calibration, Overview, usable
from ..scans.presets import PRESETS
from ..scans.problems import about_scan
from ..scans.schema import Schema
from ..scans.sensors import SENSORS, UNLIMITED, usual_range, within
from ..scans.sources import SLIVER, Scan, SkippedScans, Sources
from ..scans.units import check_positions
from .batches import Sample
from .crops import Crops, trimmed

__all__ = ["ScanDataset", "Schema"]

MAX_CLASSES = 1024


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
        units: Of the positions, such as ``'ft'``, or ``'ft,m'`` where z differs. By default the
            file's own, or else metres.
        class_map: For some labels, the label that they count as.
        reading: Keywords for ``io.read_points``.
        like: A schema whose features, statistics and voxels to keep, as for validation scans. Its
            label field, classes and class map are the defaults too.
        optional: Those of the files in ``paths`` that may lack labels, as any in a folder may.
        any_density: Whether the scans differ in density on purpose. No spacing then gets a warning,
            and crops are cut by their voxels and not by their radius.

    Attributes:
        schema: What was chosen and measured.
        class_counts: The number of points of each class.
        measured_mean: Of each input channel in these scans, whatever ``like`` says.
        column_names: The feature that each input channel belongs to.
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
        class_map: Any = (),
        reading: Mapping[str, Any] | None = None,
        like: Schema | None = None,
        optional: Sequence[Path] = (),
        any_density: bool = False,
    ) -> None:
        if not 0 <= holdout < 1:
            raise ValueError(f"holdout must be at least 0 and below 1, got {holdout}")
        scans, version = find_scans(paths), like.version if like else 2
        if like:
            label_field, class_map = (
                label_field or like.label_field or None,
                class_map or like.class_map,
            )
            classes = like.classes if classes is None else classes
        named = set(map(Path, as_tuple(paths))) - set(optional)
        sources = Sources(named, label_field, holdout, version, units, reading or {})
        sampled, last, least = self._sample_of(scans, sources)
        label_field = (label_field or default_label_field(sampled[0].sample)).lower()
        draft = replace(
            like or self._chosen(sampled, label_field, as_tuple(features), voxel_size, preset),
            label_field=label_field,
            classes=as_tuple(classes) or (),
            class_map=pairs(class_map, int, "class_map"),
            any_density=any_density or bool(like and like.any_density),
        )
        self._crops, self._counts = Crops(draft.voxel_size), Counter[int]()
        self._moments: Array | int = 0
        self.column_names: list[str] = []
        calibration, required = Calibration(draft.features, sampled), features or ()
        for path in scans:
            if scan := last if path == last.path else sources.read(path, least):
                with about_scan(path):
                    for name in (name for name in as_tuple(required) if plain(name) in SENSORS):
                        field_of(scan.cloud, name)
                    draft = self._add(scan, draft, calibration, ignore_label, sampled)
        if not self._counts:
            raise ValueError("the scans hold no finite point with one of the classes to learn")
        sources.passed.warn()
        self._finish(draft, ignore_label, keep=like is not None)

    @staticmethod
    def _sample_of(scans: list[Path], sources: Sources) -> tuple[list[Overview], Scan, int]:
        """Overviews of a few usable scans, the last of those whole, and the points a scan needs."""
        for least in (SLIVER, 1) if sources.version > 1 else (1,):
            sampled, last = list[Overview](), None
            sources.passed = SkippedScans()
            for path in defaults.spread_out(scans):
                if len(sampled) < defaults.SAMPLED_SCANS and (scan := sources.read(path, least)):
                    sampled.append((last := scan).overview.light())
            if last:
                return sampled, last, least
        raise sources.unlabelled or ValueError("the scans hold no finite point to learn from")

    @staticmethod
    def _chosen(
        sampled: list[Overview],
        label_field: str,
        features: Sequence[str] | None,
        voxel_size: Vector | None,
        preset: str | None,
    ) -> Schema:
        preset = choice(preset or defaults.usual_kind(sampled), PRESETS, "preset")
        names = [name.lower() for name in features or defaults.usual_features(sampled)]
        refuse_labels_as_feature(sampled[0].sample, label_field, names)
        names = defaults.without_palettes(names, [each.sample for each in sampled], label_field)
        spacing = defaults.usual_spacing(sampled)
        size = PRESETS[preset].voxel_size(spacing) if voxel_size is None else voxel_size
        return Schema(
            label_field,
            (),
            tuple(names),
            (),
            (),
            float_triple(size, "voxel_size"),
            spacing,
            2,
            preset,
        )

    def _limits(self, draft: Schema, sampled: list[Overview]) -> tuple[tuple[float, float], ...]:
        """Sensor fields have their curves, and heights have no marks."""
        limits = {}
        for name in set(self.column_names) - {HEIGHT}:
            having = [each.sample for each in sampled if name in each.sample]
            if having and plain(name) not in SENSORS:
                limits[name] = usual_range(
                    np.concatenate([cloud[name].ravel() for cloud in having])
                )
        return tuple(limits.get(name, UNLIMITED) for name in self.column_names)

    def _add(
        self,
        scan: Scan,
        draft: Schema,
        calibration: Calibration,
        ignore_label: int | None,
        sampled: list[Overview],
    ) -> Schema:
        cloud, overview, version = scan.cloud, scan.overview, draft.version
        cloud = (
            cloud if (kept := usable(cloud, version, draft.preset)).all() else cloud.select(kept)
        )
        refuse_labels_as_feature(cloud, draft.label_field, draft.features)
        xyz = overview.in_metres(cloud.xyz)
        check_positions(overview, draft.voxel_size, 0 if draft.any_density else draft.spacing)
        labels = mapped(labels_of(cloud, draft.label_field), draft.class_map)
        scored = np.isin(labels, draft.classes) if draft.classes else labels >= 0
        if not (scored := scored & (labels != ignore_label)).any():
            return draft
        if not kept.all():
            overview = Overview.of([cloud], version, draft.preset, "m")
        curves = calibration.curves(overview) if version > 1 else {}
        fields = feature_fields(cloud, draft.features, curves)
        names = column_names(fields, draft.features, version)
        self.column_names = self.column_names or names
        if names != self.column_names or len(draft.mean) not in (0, len(names)):
            raise ValueError("its features have another number of values than the other scans'")
        if version > 1 and not draft.limits:
            draft = replace(draft, limits=self._limits(draft, sampled))
        values = point_features(PointCloud(xyz, fields), draft.features, draft.voxel_size, version)
        self._crops.add(xyz, values, labels, scored)
        codes, counts = np.unique(labels[scored], return_counts=True)
        self._counts.update(dict(zip(codes.tolist(), counts.tolist())))
        real = np.isfinite(values)
        if draft.limits:
            real &= within(values, np.transpose(draft.limits))
        columns = (column[rows].astype(np.float64) for column, rows in zip(values.T, real.T))
        self._moments += np.array([[len(v), v.sum(), (v * v).sum()] for v in columns]).T
        return draft

    def _finish(self, draft: Schema, ignore_label: int | None, keep: bool) -> None:
        codes = [
            c for c in dict.fromkeys(draft.classes or sorted(self._counts)) if c != ignore_label
        ]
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
        """An upright cylinder with standardized features, around a labelled point drawn uniformly.

        Args:
            rng: What draws the point.
            radius: Of the cylinder.
            voxels: If given, the cylinder is narrowed until it holds about this many at most.
        """
        inside, schema = self._crops.sample(rng, radius), self.schema
        inside = trimmed(inside, schema.voxel_size, voxels) if voxels else inside
        return Sample(
            inside.xyz + rng.random(3) * schema.voxel_size,  # or the centre always sits on a corner
            standardize(inside.features, schema.mean, schema.deviation, schema.limits),
            class_indices(inside.labels, schema.classes),
        )
