"""The files of a training loop: weights with a checksum, and the state to resume from."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from lattice_contract import ARTIFACT_GRAPH_FILE
from mlx.nn import Module
from mlx.optimizers import Optimizer
from mlx.utils import tree_flatten, tree_unflatten

from ...io.storage import encode_tensors, load_tensors, remove_partial_files, write_bytes
from ...kernels import to_numpy
from .optimizer import Places, kind_of, layout_of, set_layout

FORMAT_VERSION = 2
CHECKPOINT, WEIGHTS, BEST = (f"{name}.safetensors" for name in ("checkpoint", "weights", "best"))
VALIDATION = "validation.json"


def check_version(version: Any, path: Path) -> int:
    if version is None:
        raise ValueError(f"{path} has no format version, so it was not written by a run")
    if str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(
            f"{path} has format version {version}, and this mlx-lattice reads up to "
            f"{FORMAT_VERSION}; upgrade it"
        )
    return int(version)


def write_json(path: Path, record: dict[str, Any], version: int = 1) -> None:
    write_bytes(path, json.dumps({"format_version": version, **record}, indent=2).encode() + b"\n")


@contextmanager
def read_json(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """The record and its version. What the block finds missing in it is damage."""
    try:
        record = json.loads(path.read_bytes())
        yield record, check_version(record.pop("format_version"), path)
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None


def checksum(tensors: Mapping[str, mx.array]) -> str:
    """SHA-256 over each array's name and bytes, in the order of the names."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        if tensors[name].size:
            digest.update(
                np.ascontiguousarray(to_numpy(tensors[name].flatten().view(mx.uint8))).data
            )
    return digest.hexdigest()


def write_tensors(path: Path, tree: Any, version: int = FORMAT_VERSION, **metadata: Any) -> None:
    tensors = dict(tree_flatten(tree))
    metadata |= {"format_version": version, "sha256": checksum(tensors)}
    write_bytes(path, encode_tensors(tensors, {key: str(v) for key, v in metadata.items()}))


def read_tensors(path: Path) -> tuple[dict[str, mx.array], dict[str, str]]:
    tensors, metadata = load_tensors(path)
    required = check_version(metadata.get("format_version"), path) > 1
    if (required or "sha256" in metadata) and metadata.get("sha256") != checksum(tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    return tensors, metadata


def load_into(model: Module, weights: Mapping[str, mx.array], path: Path | str) -> None:
    own = dict(tree_flatten(model.parameters()))
    shapes = [{name: a.shape for name, a in arrays.items()}.items() for arrays in (own, weights)]
    if odd := shapes[0] ^ shapes[1]:
        raise ValueError(f"{path} holds another model's weights: they differ at {min(odd)[0]}")
    places = Places(model, model.parameters())  # load_weights takes numbered keys for a list's
    places.write([weights[name].astype(own[name].dtype) for name in places.names])


def state_of(
    model: Module, optimizer: Optimizer, losses: list[float]
) -> tuple[Any, dict[str, str]]:
    """The arrays and the metadata of a checkpoint."""
    tree = {"model": model.parameters(), "optimizer": optimizer.state, "losses": mx.array(losses)}
    layout = json.dumps(layout_of(optimizer))
    return tree, {"step": str(len(losses)), "layout": layout, "optimizer": kind_of(optimizer)}


def take_state(
    model: Module,
    optimizer: Optimizer,
    tensors: Mapping[str, mx.array],
    metadata: Mapping[str, str],
    path: Path | str,
) -> list[float]:
    """Load what ``state_of`` gave, and return the loss of each step done."""
    tree: Any = tree_unflatten(list(tensors.items()))
    if not (isinstance(tree, dict) and tree.keys() == {"model", "optimizer", "losses"}):
        raise ValueError(f"{path} is not a checkpoint: it lacks the model, optimizer or losses")
    if (stored := metadata.get("optimizer", kind_of(optimizer))) != kind_of(optimizer):
        raise ValueError(
            f"{path} holds the state of {stored}, which {kind_of(optimizer)} cannot use"
        )
    load_into(model, dict(tree_flatten(tree["model"])), path)
    optimizer.state = tree["optimizer"]
    layout = json.loads(metadata.get("layout", "null"))
    set_layout(optimizer, layout and [(name, size) for name, size in layout])
    return list(tree["losses"].tolist())


@dataclass
class History:
    """What a loop has done so far.

    Attributes:
        losses: That of each step.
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
            with read_json(self.folder / VALIDATION) as (record, _):
                history.scores = [s for s in record["scores"] if s["step"] <= len(history.losses)]
        return history

    def begin(self) -> None:
        """The first step has succeeded."""

    def save_state(self, model: Module, optimizer: Optimizer, losses: list[float]) -> None:
        tree, metadata = state_of(model, optimizer, losses)
        write_tensors(self.folder / CHECKPOINT, tree, FORMAT_VERSION, **metadata)

    def save_scores(self, model: Module, history: History) -> None:
        if history.scores and history.best is history.scores[-1]:
            write_tensors(self.folder / BEST, model.parameters(), step=history.scores[-1]["step"])
        write_json(self.folder / VALIDATION, {"scores": history.scores})

    def save(self, model: Module, optimizer: Optimizer, history: History, scored: bool) -> None:
        """The scores go first: after a crash in between, the same step is scored again."""
        if scored:
            self.save_scores(model, history)
        self.save_state(model, optimizer, history.losses)


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other processes from training into it."""
    import filelock

    if folder.is_file() or (folder / ARTIFACT_GRAPH_FILE).exists():
        raise FileExistsError(f"{folder} is a file or an artifact, not a run folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / ".lock", blocking=False):
            remove_partial_files(folder)
            yield
    except filelock.Timeout:
        raise FileExistsError(f"another process is training into {folder}") from None
