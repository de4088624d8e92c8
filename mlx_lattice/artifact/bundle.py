"""The two files of an artifact, and their verification."""

import os
import re
import secrets
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import mlx.core as mx
from lattice_contract import ARTIFACT_GRAPH_FILE, ARTIFACT_WEIGHT_FILE

from ..core.types import as_array
from ..io.storage import PathLike, encode_tensors, load_tensors, write_bytes
from .inference import infer
from .plan import RuntimePlan, require
from .weights import StoredWeights

MAX_GRAPH_BYTES = 4 * 2**20
MAX_GRAPH_TOKENS = 2**18
_TOKENS_VARIABLE = "MLX_LATTICE_MAX_GRAPH_TOKENS"
_TOKEN = re.compile(r"[A-Za-z_.]{1,64}|\d{1,16}|\S")


@dataclass(frozen=True, eq=False)
class LatticeArtifact:
    """MLIR text, and the arrays that it names.

    Args:
        graph: The MLIR text.
        weights: The arrays, by the names that the graph gives them.
    """

    graph: str
    weights: Mapping[str, mx.array]


def _check_size(size: int) -> None:
    require(
        size <= MAX_GRAPH_BYTES,
        f"{ARTIFACT_GRAPH_FILE} has {size} bytes, over the limit of {MAX_GRAPH_BYTES}",
    )


def _check_tokens(graph: str) -> None:
    """Parsing costs by the token, and these are counted hundreds of times as quickly."""
    limit = int(os.environ.get(_TOKENS_VARIABLE) or MAX_GRAPH_TOKENS)
    require(
        next(islice(_TOKEN.finditer(graph), limit, None), None) is None,
        f"{ARTIFACT_GRAPH_FILE} is over the limit of {limit} tokens, or about {limit // 80} ops; "
        f"for a graph that you trust, set {_TOKENS_VARIABLE} higher",
    )


def verified_plan(graph: str) -> RuntimePlan:
    require(isinstance(graph, str), f"graph must be MLIR text, got {type(graph).__name__}")
    _check_size(len(graph))
    _check_tokens(graph)
    from .reader import read_plan  # xDSL takes a while to import

    plan = read_plan(graph)
    infer(plan, None)
    return plan


def load_lattice_artifact(path: PathLike) -> LatticeArtifact:
    """Read a bundle's two files, without verifying the graph."""
    folder = Path(path)
    require(folder.is_dir(), f"{folder} is not an artifact: there is no such folder")
    for name in (ARTIFACT_GRAPH_FILE, ARTIFACT_WEIGHT_FILE):
        require((folder / name).is_file(), f"{folder} is not an artifact: {name} is missing")
        inside = (folder / name).resolve().is_relative_to(folder.resolve())
        require(
            inside, f"{folder / name} is a link that leads outside the bundle; copy the file in"
        )
    _check_size((folder / ARTIFACT_GRAPH_FILE).stat().st_size)
    try:
        graph = (folder / ARTIFACT_GRAPH_FILE).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{folder / ARTIFACT_GRAPH_FILE} is not UTF-8 text") from None
    return LatticeArtifact(graph, StoredWeights(*load_tensors(folder / ARTIFACT_WEIGHT_FILE)))


def save_lattice_artifact(
    path: PathLike,
    graph: str,
    weights: Mapping[str, mx.array] | None = None,
    *,
    verify: bool = True,
) -> None:
    """Verify the graph and write a bundle. A failed save leaves an earlier bundle whole.

    Args:
        path: The bundle's folder.
        graph: The MLIR text.
        weights: The arrays, by the names that the graph gives them.
        verify: Whether to check the graph first. ``validate_lattice_artifact`` checks the weights.
    """
    if verify:
        verified_plan(graph)
    folder = Path(path).resolve()
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file, not a folder")
    require(
        not (folder / "run.json").exists(),
        f"{folder} holds a training run, whose weights would be lost; choose another folder",
    )
    folder.parent.mkdir(parents=True, exist_ok=True)
    stage = (
        folder if folder.exists() else folder.parent
    ) / f".artifact.{secrets.token_hex(4)}.partial"
    stage.mkdir()
    try:
        arrays = {key: as_array(value, key) for key, value in (weights or {}).items()}
        metadata = weights.metadata if isinstance(weights, StoredWeights) else None
        write_bytes(stage / ARTIFACT_WEIGHT_FILE, encode_tensors(arrays, metadata))
        write_bytes(stage / ARTIFACT_GRAPH_FILE, graph.encode())
        if folder.exists():
            _swap(stage, folder)
        else:
            stage.rename(folder)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _swap(stage: Path, folder: Path) -> None:
    """The graph leaves first and arrives last, so no reader meets it with the other's weights."""
    names = ARTIFACT_GRAPH_FILE, ARTIFACT_WEIGHT_FILE
    moves = [
        (folder / name, stage / f"earlier.{name}")
        for name in names
        if os.path.lexists(folder / name)
    ]
    moves += [(stage / name, folder / name) for name in reversed(names)]
    for done, move in enumerate(moves):
        try:
            os.replace(*move)
        except BaseException:
            for source, target in reversed(moves[:done]):
                os.rename(target, source)
            raise
