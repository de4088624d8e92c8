"""From a scan's points to what the network is told about each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...clouds.fields import field_of, has_field
from ...clouds.units import parse_units
from ...io import PointCloud
from ...io.problems import naming
from ...kernels import Array
from ...ops.spacing import plan_density, standing_height
from .heights import fill_heights
from .overview import ENOUGH, Overview
from .schema import Schema
from .sensors import UNLIMITED, Calibration, Curve, within

HEIGHT = "height"
"""A feature that no file has to hold."""

_GRID = 3840  # voxels: a multiple of every cell of the heights, and of a network's strides
_MOST_VOXELS = 2**30  # along an axis, so that a turned scan still fits int32
_EXACT = 2**52  # float64 counts voxels exactly up to here
_UNLIKE = 2.3  # a ratio of spacings; feet give 3.3
_TALLEST = 50  # metres: a tenth of few forests or towns stands higher
_DENSEST_IN_FEET = 5  # points a square foot
_WIDEST_GAP = 11  # voxels: the side of the square that one point stands for
_STRAYS = 2000  # points: a tile of water may hold as many, and should not stop a survey
_OUTLIER = 6  # deviations
_BLOCK = 2**13  # points, which stay in the cache


def grid_origin(low: Array, schema: Schema) -> Array:
    """Where the voxels start, for points above ``low``."""
    if not schema.recipe.has_shared_grid:
        return low
    period = _GRID * np.array(schema.voxel_size)
    return np.asarray(np.floor(low / period) * period)


def check_span(overview: Overview, schema: Schema) -> None:
    """Refuse points that no grid of the schema's voxels holds."""
    size, extents = np.array(schema.voxel_size), overview.extents
    if (extents >= _MOST_VOXELS * size).any() or (np.abs(overview.low) >= _EXACT * size).any():
        raise ValueError(
            f"its points span {extents.max():.3g} from {np.abs(overview.low).max():.3g}, which is "
            f"over 2^30 voxels of {size.min()}; remove the far outliers"
        )


def check_density(overview: Overview, schema: Schema, units: str | None) -> None:
    """Refuse a scan that is too sparse for a model of any density, unless its unit was told."""
    least = (_WIDEST_GAP * schema.voxel_size[0]) ** -2
    if schema.any_density and overview.points >= ENOUGH / 10:
        density = plan_density(overview.patch)
        cause = f"it has {density:.2g} points a square metre, and the model needs {least:.2g}"
        is_stray = overview.scale is not None and overview.points < _STRAYS
        if density < least and (units or is_stray):
            overview.warn(f"{cause}, so do not trust its labels")
        elif density < least:
            raise ValueError(
                f"it is too sparse to label: {cause}; check its `units`, and name them"
            )


def _sign_of_other_units(overview: Overview, schema: Schema) -> str | None:
    width = overview.extents[:2].max()
    if not schema.any_density:
        spacing, usual = overview.spacing, schema.spacing
        if spacing and usual and not 1 / _UNLIKE < spacing / usual < _UNLIKE:
            return f"its points lie {spacing:.2g} apart, and the model is for {usual:.2g}"
    elif width < 10 * schema.voxel_size[0]:
        return f"it is {width:.3g} wide, which voxels of {schema.voxel_size[0]} m do not suit"
    elif overview.scale is None and plan_density(overview.patch) < _DENSEST_IN_FEET:
        tall = max(map(standing_height, (overview.patch, overview.sample.xyz)))
        if tall > _TALLEST:
            return f"its trees or buildings stand {tall:.0f} high, as they would in feet"
    return None


def _check_units(overview: Overview, schema: Schema) -> None:
    """A scan that names no unit is taken to be in metres, unless there is a sign that it is not."""
    told = schema.training_units
    if overview.scale is None and told and (parse_units(told) != 1).any():
        raise ValueError(
            f"it names no unit, and the run was trained with `units={told!r}`; pass that again, "
            "or `units='m'`"
        )
    if overview.points < ENOUGH:
        return
    if 0 < overview.extents[:2].max() < min(1, overview.extents[2] / 100):
        raise ValueError("its x and y look like degrees; reproject it to metres or feet")
    if not (sign := _sign_of_other_units(overview, schema)):
        return
    if overview.scale is None:
        raise ValueError(
            f"{sign}; check its units, and name them, as in `units='ft'` or `units='m'`"
        )
    overview.warn(f"{sign}; a model for its density would label it better")


def _check_values(overview: Overview, name: str, column: Array, mean: float, spread: float) -> None:
    """Point out a feature on another scale than in training, such as 0 to 1 for 0 to 65535."""
    values = column[np.isfinite(column)].astype(np.float64)
    if len(column) >= ENOUGH and not len(values):
        overview.warn(f"a scan has no values in {name}; going without")
    if len(values) < ENOUGH or 1 / 8 < values.std() / spread < 8:
        return
    if abs(values.mean() - mean) > spread / 2:
        overview.warn(
            f"a scan's {name} averages {values.mean():.2g}, and the model is for {mean:.2g}; "
            "check its scale"
        )


def stored_fields(cloud: PointCloud, schema: Schema) -> dict[str, Array]:
    """The fields among the features that the cloud has, each as a matrix."""
    names = (name for name in schema.features if name != HEIGHT and has_field(cloud, name))
    found = {name: field_of(cloud, name) for name in names}
    return {name: v.reshape(len(v), math.prod(v.shape[1:])) for name, v in found.items()}


@dataclass(frozen=True)
class Intake:
    """How one scan's fields become features, whichever piece of it they come in.

    Attributes:
        columns: For each feature, its input channels.
    """

    curves: Mapping[str, Curve | None]
    columns: Mapping[str, slice]

    @classmethod
    def checked(cls, schema: Schema, overview: Overview, calibration: Calibration) -> "Intake":
        """Raises or warns of whatever in the scan does not suit the schema."""
        with naming(overview.path):
            check_span(overview, schema)
            _check_units(overview, schema)
            curves = calibration.curves(overview) if schema.recipe.reads_meanings else {}
            fields = stored_fields(overview.sample, schema)
            columns, end = {}, 0
            for name in schema.features:
                if name == HEIGHT:
                    width = schema.recipe.height_columns
                elif name in curves and not curves[name]:
                    width = 1
                elif field_of(overview.sample, name).dtype.kind not in "biuf":
                    raise ValueError(f"feature {name!r} is not numeric")
                else:
                    width = fields[name].shape[1]
                columns[name] = slice(end, end + width)
                end += width
            if schema.mean and end != len(schema.mean):
                raise ValueError(f"expected {len(schema.mean)} feature values per point, got {end}")
        for name in fields.keys() - curves.keys() if schema.mean else ():
            for i, column in enumerate(fields[name].T, columns[name].start):
                is_real = within(column, schema.limits[i] if schema.limits else UNLIMITED)
                has_marks = 2 * is_real.sum() > len(column)  # otherwise it is on another scale
                values = column[is_real] if has_marks else column
                _check_values(overview, name, values, schema.mean[i], schema.deviation[i])
        return cls(curves, columns)

    @property
    def column_names(self) -> list[str]:
        """The feature that each input channel belongs to."""
        return [name for name, own in self.columns.items() for _ in range(own.start, own.stop)]

    def fill_fields(self, out: Array, fields: Mapping[str, Array]) -> None:
        """Fill the channels that come from ``stored_fields``."""
        for name, own in self.columns.items():
            if name in self.curves:
                curve = self.curves[name]
                out[:, own] = curve(fields[name]) if curve else np.nan
            elif name != HEIGHT:
                with np.errstate(over="ignore"):
                    out[:, own] = fields[name]

    def fill_computed(self, out: Array, xyz: Array, schema: Schema, origin: Array) -> Array:
        """Fill the other channels, for the first ``len(out)`` of these points in metres.

        It returns the positions at which the network sees them.
        """
        if HEIGHT not in self.columns:
            return xyz[: len(out)]
        own = out[:, self.columns[HEIGHT]]
        return fill_heights(own, xyz, schema.voxel_size, origin, schema.recipe)

    def of_scan(self, cloud: PointCloud, overview: Overview, schema: Schema) -> tuple[Array, Array]:
        """A whole scan's positions for the network, and its features, not yet standardized."""
        out = np.empty((len(cloud), len(self.column_names)), np.float32)
        self.fill_fields(out, stored_fields(cloud, schema))
        xyz, origin = overview.in_metres(cloud.xyz), grid_origin(overview.low, schema)
        return self.fill_computed(out, xyz, schema, origin), out


def standardize(features: Array, schema: Schema) -> Array:
    """In place: to mean 0 and deviation 1, with outliers clipped and missing values at the mean."""
    for column, own in zip(features.T, schema.limits):
        if tuple(own) != UNLIMITED:
            column[~within(column, own)] = np.nan
    # Repeated for each row, since NumPy is slow along a short last axis.
    rows = min(len(features), _BLOCK)
    mean, deviation = (np.tile(np.float32(v), (rows, 1)) for v in (schema.mean, schema.deviation))
    for begin in range(0, len(features), _BLOCK):
        block = features[begin : begin + _BLOCK]
        block -= mean[: len(block)]
        block /= deviation[: len(block)]
        block[np.isnan(block)] = 0
        np.clip(block, -_OUTLIER, _OUTLIER, out=block)
    return features
