"""Which fields are colour, intensity and so on, by the names that tools give them."""

from collections.abc import Iterable, Mapping

import numpy as np

from ..kernels import Array
from .description import Range

RGB, NORMAL = ("red", "green", "blue"), ("nx", "ny", "nz")
PCL_NORMAL = ("normal_x", "normal_y", "normal_z")
NORMAL_ALIASES = dict(zip(NORMAL + PCL_NORMAL, PCL_NORMAL + NORMAL))
LABELS = ("classification", "label", "labels", "class", "semantic", "segment", "semclass")
SPELLINGS: dict[str, list[tuple[str, ...]]] = {
    "colour": [RGB],
    "intensity": [("intensity",)],
    "normals": [NORMAL, ("normalx", "normaly", "normalz")],
    "time": [("gpstime",), ("time",), ("timestamp",)],
    "scan angle": [("scanangle",), ("scananglerank",)],
    "labels": [(name,) for name in LABELS],
}
"""As ``plain`` gives them, the likeliest first."""

FIXED_RANGES = {
    "nx": (-1, 1),
    "normalx": (-1, 1),
    "scanangle": (-30_000, 30_000),
    "scananglerank": (-180, 180),
}
"""By a role's first field. Both scan angles reach 180 degrees."""

TRIPLES = dict.fromkeys(("color", "colors", "colour", "colours", "rgb"), RGB)
TRIPLES |= dict.fromkeys(("normal", "normals"), NORMAL)
"""Fields that hold three others in one."""

TYPED_RANGES: dict[str, Range] = {"uint8": (0, 255), "uint16": (0, 65535)}
_USUAL_RANGES = (0, 1), (0, 255), (0, 65535), (-2048, 2047)  # the last is Leica's


def plain(name: str) -> str:
    """The same for ``return_number``, ``ReturnNumber`` and CloudCompare's ``scalar_`` form."""
    return name.lower().removeprefix("scalar_").replace("_", "").replace(" ", "")


def fields_in_role(fields: Mapping[str, Array], role: str) -> tuple[str, ...]:
    usable = [name for name, v in fields.items() if v.ndim == 1 and v.dtype.kind in "iuf"]
    known = {plain(name): name for name in sorted(usable, key=len, reverse=True)}
    names = next((names for names in SPELLINGS[role] if known.keys() >= set(names)), ())
    return tuple(known[name] for name in names)


def range_by_values(parts: Iterable[Array]) -> Range | None:
    """The narrowest usual range that holds them. Fractions under 0 are on no usual scale."""
    low, high, is_whole = 0.0, 0.0, True
    for values in (part[np.isfinite(part)] for part in parts):
        low, high = min(low, float(values.min(initial=0))), max(high, float(values.max(initial=0)))
        is_whole = is_whole and not (low < 0 and (values % 1).any())
    return next((r for r in _USUAL_RANGES if is_whole and r[0] <= low and high <= r[1]), None)


def shares(values: Array, limits: Range) -> Array:
    return np.asarray((values.astype(np.float64) - limits[0]) / (limits[1] - limits[0]))


def in_16_bits(values: Array, limits: Range) -> Array:
    """As LAS prescribes, 8 bits are multiplied by 256."""
    wide = values * 256.0 if limits == (0, 255) else shares(values, limits) * 65535
    return np.asarray(np.nan_to_num(wide).round().clip(0, 65535).astype(np.uint16))
