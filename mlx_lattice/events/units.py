"""Physical units, as pint's quantities around MLX arrays. pint itself is never imported here."""

import sys
from typing import Any

type Unit = Any
"""A pint unit, or None for a plain number."""

_OURS = (
    "matrix.BinaryArray",
    *(f"compressed.{n}" for n in ("CSR", "CSC", "FixedNumPerPre", "FixedNumPerPost")),
    *(f"implicit.JITC{n}" for n in ("Scalar", "Normal", "Uniform")),
)


def split(value: Any) -> tuple[Any, Unit]:
    """A quantity's magnitude and unit. Any other value comes back with None."""
    if not (pint := sys.modules.get("pint")):
        return value, None
    # So that `quantity * matrix` is left to the matrix.
    if (deferring := pint.compat.upcast_type_map).get(f"{__package__}.{_OURS[0]}", 0) == 0:
        deferring.update(dict.fromkeys(f"{__package__}.{name}" for name in _OURS))
    if isinstance(value, pint.Unit):
        return 1.0, value
    return (value.magnitude, value.units) if isinstance(value, pint.Quantity) else (value, None)


def attach(magnitude: Any, unit: Unit) -> Any:
    return magnitude if unit is None else type(1 * unit)(magnitude, unit)


def times(a: Unit, b: Unit) -> Unit:
    return a if b is None else b if a is None else a * b


def converted(magnitude: Any, unit: Unit, wanted: Unit) -> Any:
    """The magnitude in the wanted unit, where None is dimensionless. A mismatch is pint's error."""
    if unit is wanted or (unit is not None and wanted is not None and unit == wanted):
        return magnitude
    return attach(magnitude, wanted / wanted if unit is None else unit).m_as(
        "" if wanted is None else wanted
    )


def in_unit(value: Any, unit: Unit) -> tuple[Any, Unit]:
    """New values for something in ``unit``. Plain numbers are taken to be in it already."""
    magnitude, own = split(value)
    if own is None or unit is None:
        return magnitude, unit if own is None else own
    return converted(magnitude, own, unit), unit
