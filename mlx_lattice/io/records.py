"""Names and types for the formats that store points as records under a text header."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..kernels import Array, warn

type Type = np.dtype[Any]


def holds(kind: Type, values: Array) -> bool:
    """Whether every value is the same in that type."""
    if values.dtype == kind:
        return True
    with np.errstate(all="ignore"):
        cast = values.astype(kind)
        return np.array_equal(cast, values, equal_nan=True) and np.array_equal(
            cast.astype(values.dtype), values, equal_nan=True
        )


def exact_type(name: str, parts: Iterable[Array], types: Iterable[str]) -> Type:
    """The first of ``types`` that holds every part exactly."""
    left = [np.dtype(kind) for kind in types]
    for values in parts:
        left = [kind for kind in left if holds(kind, values)]
        if not left:
            raise ValueError(f"this format has no type that holds field {name!r} ({values.dtype})")
    return left[0]


def not_numbers(fields: dict[str, Array]) -> list[str]:
    return [name for name, values in fields.items() if values.dtype.kind not in "biuf"]


def one_word_names(names: Iterable[str], forbidden: str = r"[^!-~]|#") -> dict[str, str]:
    """For each name, one word of ASCII. A space becomes an underscore, which reads alike."""
    words: dict[str, str] = {}
    for name in (names := list(names)):
        bare = "".join(
            c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c)
        )
        word = re.sub(forbidden, "_", bare)
        while not word.strip("_") or word in words.values() or (word != name and word in names):
            word = f"field_{word}"
        if word != name.replace(" ", "_"):
            warn(f"field {name!r} is written as {word!r}, since this format cannot hold its name")
        words[name] = word
    return words


def as_records(columns: dict[str, Array], types: dict[str, Type]) -> Array:
    """Little-endian records, with a field for each of ``types``."""
    layout = [
        (f"f{i}", t.newbyteorder("<"), columns[n].shape[1:])
        for i, (n, t) in enumerate(types.items())
    ]
    records = np.empty(len(columns["x"]), layout)
    for i, name in enumerate(types):
        records[f"f{i}"] = columns[name]
    return records


def typed_rows(lines: list[str], layout: Type) -> Array:
    """The rows of an ASCII PLY or PCD body, where a comma can only be a decimal mark."""
    if not lines:
        return np.empty(0, layout)
    return np.loadtxt((line.replace(",", ".") for line in lines), layout, ndmin=1)
