"""Pictures of a run. Without matplotlib (extra ``plot``) there are none."""

import tempfile
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..core.extras import from_extra
from ..kernels import Array
from ..storage.files import replacing
from .metrics import IGNORE, class_indices

LOSS, PREDICTION, VALIDATION = NAMES = "loss.png", "prediction.png", "validation.png"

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


def score_curve(path: Path, scores: list[dict[str, float]]) -> None:
    if scores and (figure := _figure(6, 3.2)):
        axes = figure.subplots()
        for name in list(scores[0])[1:]:
            axes.plot(*np.transpose([(row["step"], row[name]) for row in scores]), "o-", label=name)
        axes.set(xlabel="step", ylabel="on the validation crops")
        axes.legend(frameon=False)
        _save(figure, path)


def check_picture(path: Path) -> None:
    """Before the work, where the caller has asked for one."""
    from_extra("matplotlib", "plot", "a picture")
    if path.suffix.lower() != ".png":
        raise ValueError(f"a picture is a .png file; do not name it {path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


class View:
    """Some of any number of points, with their predicted and perhaps their true labels."""

    def __init__(self) -> None:
        self._parts: list[Array] = []
        self._step = 1

    def __bool__(self) -> bool:
        return any(map(len, self._parts))

    def add(self, xyz: Array, *labels: Array) -> None:
        self._parts.append(np.column_stack([part[:: self._step] for part in (xyz, *labels)]))
        while sum(map(len, self._parts)) > _MOST_POINTS:
            self._parts, self._step = [np.concatenate(self._parts)[::2].copy()], 2 * self._step

    def draw(
        self, path: Path, classes: Sequence[int], names: Mapping[int, str], field: str
    ) -> None:
        """From above, the points whose last label is among the classes."""
        table = np.concatenate(self._parts) if self else np.zeros((0, 4))
        table = table[class_indices(table[:, -1], classes) != IGNORE]
        if not len(table):
            return
        table = table[np.argsort(table[:, 2])]
        plan, panels = table[:, :2] - table[:, :2].min(axis=0), table.shape[1] - 3
        if np.ptp(plan[:, 1]) > np.ptp(plan[:, 0]):  # the long side lies along the page
            plan = plan[:, ::-1] * [1, -1] + [0, plan[:, 0].max()]
        aspect = float(np.clip(np.ptp(plan[:, 1]) / max(np.ptp(plan[:, 0]), 1e-9), 0.2, 1))
        if not (figure := _figure(11, 10.4 / panels * aspect + 1.1)):
            return
        from matplotlib import colormaps, colors, patches

        known = _LAS_CLASSES if field == "classification" else {}
        styles = [
            known.get(code, ("", colormaps["tab20"](i % 20))) for i, code in enumerate(classes)
        ]
        palette = np.array([*(colors.to_rgb(colour) for _, colour in styles), (0, 0, 0)])
        size = float(np.clip(16e5 / panels**2 * aspect / len(table), 0.6, 30))
        for axes, title, labels in zip(
            figure.subplots(1, panels, squeeze=False)[0], ("prediction", "truth"), table.T[3:]
        ):
            shown = palette[class_indices(labels, classes)]
            axes.scatter(*plan.T, s=size, c=shown, linewidths=0, marker="s")
            axes.set(title=title, aspect="equal")
            axes.margins(0)
        keys = [
            patches.Patch(color=colour, label=f"{code} {names.get(code, name)}".replace("$", r"\$"))
            for code, (name, colour) in zip(classes, styles)
        ]
        figure.legend(
            handles=keys[:24], loc="outside lower center", ncols=min(len(keys), 4), frameon=False
        )
        _save(figure, path)
