"""Semantic3D: ``NAME.txt``, with a label on each line of ``NAME.labels``. 0 means unlabelled."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...clouds.cloud import PointCloud
from ...clouds.roles import RGB
from ..encoding import open_text
from ..problems import explained


def is_scan(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and path.with_suffix(".labels").is_file()


def read(path: Path, read_file: Callable[..., PointCloud]) -> PointCloud:
    cloud, file = read_file(path), path.with_suffix(".labels")
    if "column_7" in cloud and "column_8" not in cloud:  # the file names none
        names = dict(zip(("column_4", "column_5", "column_6", "column_7"), ("intensity", *RGB)))
        fields = {name: cloud[column] for column, name in names.items()}
        cloud = replace(cloud, fields=fields, aliases=tuple(names.items()))
    with explained(f"cannot read {file}", "it is damaged"), open_text(file) as lines:
        labels = np.loadtxt(lines, np.int32, ndmin=1)
        if labels.shape != (len(cloud),):
            raise ValueError(f"it has {labels.size} labels for {len(cloud)} points")
    cloud.fields.setdefault("label", labels)
    return cloud
