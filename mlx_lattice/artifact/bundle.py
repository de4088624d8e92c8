"""The two files of an artifact, and their verification."""

import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import mlx.core as mx
from lattice_contract import ARTIFACT_GRAPH_FILE, ARTIFACT_WEIGHT_FILE

from ..core.types import as_array
from ..storage.files import PathLike, replacing_files, whole_files, write_bytes
from ..storage.records import encode_tensors, load_tensors
from .inference import infer
from .plan import RuntimePlan, require
from .weights import StoredWeights

SCHEMA_FILE = "schema.json"
"""Beside the artifact of a training run."""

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
    folder = whole_files(Path(path))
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
    arrays = {key: as_array(value, key) for key, value in (weights or {}).items()}
    metadata = weights.metadata if isinstance(weights, StoredWeights) else None
    with replacing_bundle(path) as stage:
        write_bytes(stage / ARTIFACT_WEIGHT_FILE, encode_tensors(arrays, metadata))
        write_bytes(stage / ARTIFACT_GRAPH_FILE, graph.encode())


def replacing_bundle(path: PathLike) -> AbstractContextManager[Path]:
    """A folder to write a bundle in, which then replaces the one at ``path`` whole."""
    folder = Path(path).resolve()
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file, not a folder")
    require(
        not (whole_files(folder) / "run.json").exists(),
        f"{folder} holds a training run, whose weights would be lost; choose another folder",
    )
    return replacing_files(folder, (ARTIFACT_GRAPH_FILE, ARTIFACT_WEIGHT_FILE, SCHEMA_FILE))
