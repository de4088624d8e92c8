"""The units that a text file's header gives its positions."""

import re
from typing import NamedTuple

from ..crs import Unit, Units
from .layout import AXES, Layout, split

_LENGTHS = {
    "m|met(re|er)s?": Unit("metre", 1.0),
    "cm": Unit("centimetre", 0.01),
    "mm": Unit("millimetre", 0.001),
    "i?ft|f(oo|ee)t": Unit("foot", 0.3048),
    r"us[-_ ]?(survey[-_ ])?(ft|f(oo|ee)t)|ft[-_ ]?us|sft": Unit("US survey foot", 1200 / 3937),
}


class Header(NamedTuple):
    units: Units


def _unit_of(axis: str, layout: Layout) -> Unit | None:
    """As in ``X [ft]``, ``Easting (ft)`` and ``x_ft``, or from a row of units."""
    assert layout.names
    names, *rows = layout.heading
    bracketed = rf"(?i)\b(?:{axis}|{AXES[axis]}) *[(\[](?P<unit>[^)\]]*)"
    found = re.search(bracketed, names) or re.search(rf"(?i)\b{axis}_(?P<unit>m|ft)\b", names)
    words = [found["unit"]] if found else []
    for row in rows:
        words += split(row, layout.delimiter)[layout.names.index(axis) :][:1]
    for word in words:
        for spellings, unit in _LENGTHS.items():
            if re.fullmatch(spellings, word.strip("([ ])"), re.IGNORECASE):
                return unit
    return None


def header_of(layout: Layout) -> Header | None:
    """None unless a unit is another than the metre, which is what any file is taken to be in."""
    units = Units(_unit_of("x", layout), _unit_of("z", layout))
    return Header(units) if any(unit and unit.metres != 1 for unit in units) else None
