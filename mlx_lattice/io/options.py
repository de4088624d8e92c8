"""What a caller may say of a file in place of our guesses."""

import codecs
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral

type Columns = int | str | Sequence[str] | None

_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of ``read_points``, checked. ``columns`` ends as a count or a tuple of names."""

    columns: Columns = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    needed: Collection[str] | None = None

    def __post_init__(self) -> None:
        columns, delimiter = self.columns, _DELIMITERS.get(self.delimiter or "", self.delimiter)
        if isinstance(columns, str):
            columns = int(columns) if columns.isdecimal() else columns.split(",")
        if isinstance(columns, int | Integral):
            if (columns := int(columns)) < 3:
                raise ValueError(f"columns must be at least 3, got {columns}")
        elif columns is not None:
            columns = tuple(str(name).strip().lower() for name in columns)
            if not {"x", "y", "z"} <= set(columns):
                raise ValueError(
                    f"columns must be a count, or names with x, y and z, got {columns}"
                )
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError(
                f"delimiter must be one character, 'tab' or 'space', got {delimiter!r}"
            )
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {self.decimal!r}")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"there is no encoding {self.encoding!r}") from None
        vars(self).update(columns=columns, delimiter=delimiter)

    @property
    def names(self) -> list[str] | None:
        return list(self.columns) if isinstance(self.columns, tuple) else None

    @property
    def width(self) -> int | None:
        return self.columns if isinstance(self.columns, int | None) else len(self.columns)
