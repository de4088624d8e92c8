"""Finds the labels of a folder's scans, some of which may have none."""

from pathlib import Path

from ...clouds.fields import default_label_field, labels_of
from ...io import PointCloud
from ...io.problems import naming
from ...kernels import warn


class PassedOver:
    """The scans that are left out, for one note on each reason."""

    def __init__(self) -> None:
        self._paths: dict[str, dict[Path, None]] = {}
        self.first_error: ValueError | None = None

    def add(self, path: Path, reason: str) -> None:
        self._paths.setdefault(reason, {})[path] = None

    def label_field(self, path: Path, cloud: PointCloud, field: str | None) -> str | None:
        """``field`` or the usual one, if the scan has it. Otherwise the scan is passed over."""
        try:
            with naming(path):
                field = field or default_label_field(cloud)
                labels_of(cloud.select(slice(0)), field, quiet=True)
        except ValueError as error:
            self.first_error = self.first_error or error
            self.add(path, "no labels")
            return None
        return field

    def warn(self) -> None:
        for reason, (first, *more) in self._paths.items():
            others = f" and {len(more)} more" if more else ""
            warn(f"passed over {first}{others}: {reason}")
