"""The units that a text file's header gives its positions."""

import re

from ...clouds.crs import METRE, Frame, Unit, Units
from .layout import Layout, split

_LENGTHS = {
    "m|met(re|er)s?": METRE,
    "cm": Unit("centimetre", 0.01),
    "mm": Unit("millimetre", 0.001),
    "i?ft|f(oo|ee)t": Unit("foot", 0.3048),
    r"us[-_ ]?(survey[-_ ]?)?(ft|f(oo|ee)t)|ft[-_ ]?us|sft": Unit("US survey foot", 1200 / 3937),
}


def _unit_of(axis: str, layout: Layout) -> Unit | None:
    """As in ``X [ft]``, ``Easting (ft)`` and ``x_ft``, or from a row of units."""
    assert layout.names
    (names, *rows), index = layout.heading, layout.names.index(axis)
    # Without their spaces, brackets stay with their names whatever the delimiter.
    names = re.sub(r" *[(\[][^)\]]*[)\]]", lambda found: found[0].replace(" ", ""), names)
    name = "".join(split(names.lstrip("#/% "), layout.delimiter)[index:][:1])
    words = re.findall(r"(?i)(?:[(\[]|^._)([^)\]]*)", name)
    words += [cell for row in rows for cell in split(row, layout.delimiter)[index:][:1]]
    for word in words:
        for spellings, unit in _LENGTHS.items():
            if re.fullmatch(spellings, word.strip("([ ])"), re.IGNORECASE):
                return unit
    return None


def frame_of(layout: Layout) -> Frame | None:
    """None unless a unit is another than the metre, which is what any file is taken to be in."""
    units = Units(_unit_of("x", layout), _unit_of("z", layout))
    return Frame(units=units) if any(unit and unit.metres != 1 for unit in units) else None
