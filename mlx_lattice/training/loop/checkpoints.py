"""The files of a training loop: weights with a checksum, and the state to resume from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn import Module
from mlx.optimizers import Optimizer
from mlx.utils import tree_flatten, tree_unflatten

from ...models.attributes import fixed_arrays, unpack_into, without_fixed
from ...nn.arrays import ModelArrays
from ...storage.records import read_json, read_tensors, write_json, write_tensors
from .optimizer import kind_of, layout_of, set_layout

CHECKPOINT, WEIGHTS, BEST = (f"{name}.safetensors" for name in ("checkpoint", "weights", "best"))
VALIDATION = "validation.json"


def load_into(model: Module, weights: Mapping[str, mx.array], path: Path | str) -> None:
    own = dict(tree_flatten(model.parameters()))
    shapes = [{name: a.shape for name, a in arrays.items()}.items() for arrays in (own, weights)]
    if odd := shapes[0] ^ shapes[1]:
        raise ValueError(f"{path} holds another model's weights: they differ at {min(odd)[0]}")
    places = ModelArrays(model, model.parameters())  # load_weights takes numbered keys for a list's
    places.write([weights[name].astype(own[name].dtype) for name in places.names])


def state_of(
    model: Module, optimizer: Optimizer, losses: list[float]
) -> tuple[Any, dict[str, str]]:
    """The arrays and the metadata of a checkpoint."""
    tree = {"model": model.parameters(), "optimizer": optimizer.state, "losses": mx.array(losses)}
    layout = json.dumps(layout_of(optimizer))
    metadata = {"step": str(len(losses)), "layout": layout, "optimizer": kind_of(optimizer)}
    fixed, listing = fixed_arrays(model)
    return tree | fixed, metadata | listing


def take_state(
    model: Module,
    optimizer: Optimizer,
    tensors: Mapping[str, mx.array],
    metadata: Mapping[str, str],
    path: Path | str,
) -> list[float]:
    """Load what ``state_of`` gave, and return the loss of each step done."""
    tree: Any = tree_unflatten(list(without_fixed(tensors).items()))
    if not (isinstance(tree, dict) and tree.keys() == {"model", "optimizer", "losses"}):
        raise ValueError(f"{path} is not a checkpoint: it lacks the model, optimizer or losses")
    if (stored := metadata.get("optimizer", kind_of(optimizer))) != kind_of(optimizer):
        raise ValueError(
            f"{path} holds the state of {stored}, which {kind_of(optimizer)} cannot use"
        )
    load_into(model, dict(tree_flatten(tree["model"])), path)
    unpack_into(model, tensors, metadata)
    optimizer.state = tree["optimizer"]
    layout = json.loads(metadata.get("layout", "null"))
    set_layout(optimizer, layout and [(name, size) for name, size in layout])
    return list(tree["losses"].tolist())


@dataclass
class History:
    """What a loop has done so far.

    Attributes:
        losses: The loss of each step.
        scores: For each scoring, the ``step`` after which it came, and the task's metrics.
    """

    losses: list[float] = field(default_factory=list)
    scores: list[dict[str, float]] = field(default_factory=list)

    @property
    def best(self) -> dict[str, float] | None:
        """The first scoring whose first metric is the highest, if there was any."""
        return max(
            self.scores,
            key=lambda row: np.nan_to_num([*row.values()][1], nan=-np.inf),
            default=None,
        )


class Checkpoints:
    """The folder in which a loop keeps its state."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def restore(self, model: Module, optimizer: Optimizer) -> History:
        if not (path := self.folder / CHECKPOINT).exists():
            return History()
        history = History(take_state(model, optimizer, *read_tensors(path), path))
        if (self.folder / VALIDATION).exists():
            scores = read_json(self.folder / VALIDATION, History)[0].scores
            history.scores = [row for row in scores if row["step"] <= len(history.losses)]
            for row in history.scores:
                row["step"] = int(row["step"])
        return history

    def begin(self) -> None:
        """The first step has succeeded."""

    def save_state(self, model: Module, optimizer: Optimizer, losses: list[float]) -> None:
        tree, metadata = state_of(model, optimizer, losses)
        write_tensors(self.folder / CHECKPOINT, tree, **metadata)

    def save_best(self, model: Module, step: float) -> None:
        """The parameters alone, since ``load_weights`` refuses any other array."""
        write_tensors(self.folder / BEST, model.parameters(), step=step)

    def save_scores(self, model: Module, history: History) -> None:
        if history.scores and history.best is history.scores[-1]:
            self.save_best(model, history.scores[-1]["step"])
        write_json(self.folder / VALIDATION, {"scores": history.scores})

    def save(self, model: Module, optimizer: Optimizer, history: History, scored: bool) -> None:
        """The scores go first: after a crash in between, the same step is scored again."""
        if scored:
            self.save_scores(model, history)
        self.save_state(model, optimizer, history.losses)
