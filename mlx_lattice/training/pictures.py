"""Pictures of a run. Without matplotlib (extra ``plot``) there are none."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..io.storage import replacing
from ..kernels import Array
from .dataset import Schema
from .metrics import IGNORE, class_indices

_LAS_CLASSES = {
    1: ("unclassified", "#9e9e9e"),
    2: ("ground", "#c9a66b"),
    3: ("low vegetation", "#c5e86c"),
    4: ("medium vegetation", "#5cb85c"),
    5: ("high vegetation", "#1b5e20"),
    6: ("building", "#d1495b"),
    9: ("water", "#3b8fd9"),
}
_MOST_POINTS = 400_000


def _figure(width: float, height: float) -> Any:
    if not find_spec("matplotlib"):
        return None
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=110, layout="constrained")


def _save(figure: Any, path: Path) -> None:
    with replacing(path) as file:
        figure.savefig(file, format="png")


def loss_curve(path: Path, losses: list[float]) -> None:
    if figure := _figure(6, 3.2):
        axes, window = figure.subplots(), max(1, len(losses) // 30)
        smooth = np.convolve(losses, np.ones(window) / window, "valid")
        axes.plot(np.arange(len(losses)) + 1, losses, color="#b8cbe0", linewidth=0.7)
        axes.plot(np.arange(len(smooth)) + (window + 1) / 2, smooth, color="#1f5a96")
        axes.set(xlabel="step", ylabel="training loss", ylim=(0, None))
        _save(figure, path)


def comparison(path: Path, xyz: Array, truth: Array, predicted: Array, schema: Schema) -> None:
    """The scored points from above, in their predicted and their true classes."""
    rows = np.flatnonzero(class_indices(truth, schema.classes) != IGNORE)
    rows = rows[:: 1 + len(rows) // _MOST_POINTS]
    if not len(rows):
        return
    rows = rows[np.argsort(xyz[rows, 2])]
    plan = xyz[rows, :2] - xyz[rows, :2].min(axis=0)
    if np.ptp(plan[:, 1]) > np.ptp(plan[:, 0]):  # the long side lies along the page
        plan = plan[:, ::-1] * [1, -1] + [0, plan[:, 0].max()]
    aspect = float(np.clip(np.ptp(plan[:, 1]) / max(np.ptp(plan[:, 0]), 1e-9), 0.2, 1))
    if not (figure := _figure(11, 5.2 * aspect + 1.1)):
        return
    from matplotlib import colormaps, colors, patches

    known = _LAS_CLASSES if schema.label_field == "classification" else {}
    styles = [
        known.get(code, ("", colormaps["tab20"](i % 20))) for i, code in enumerate(schema.classes)
    ]
    palette = np.array([colors.to_rgb(colour) for _, colour in styles])
    size = float(np.clip(4e5 * aspect / len(rows), 0.6, 30))
    for axes, title, labels in zip(
        figure.subplots(1, 2), ("prediction", "truth"), (predicted, truth)
    ):
        axes.scatter(
            *plan.T,
            s=size,
            c=palette[class_indices(labels[rows], schema.classes)],
            linewidths=0,
            marker="s",
        )
        axes.set(title=title, aspect="equal")
        axes.margins(0)
    keys = [
        patches.Patch(color=colour, label=f"{code} {name}")
        for code, (name, colour) in zip(schema.classes, styles)
    ]
    figure.legend(
        handles=keys[:24], loc="outside lower center", ncols=min(len(keys), 8), frameon=False
    )
    _save(figure, path)
