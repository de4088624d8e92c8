"""Verification without running."""

from dataclasses import dataclass

from ..storage.files import PathLike
from .bundle import LatticeArtifact, load_lattice_artifact, verified_plan
from .program import LatticeProgram


@dataclass(frozen=True)
class LatticeMLIRStatus:
    """Whether a graph is valid, and if not, why.

    Args:
        valid: The verdict.
        diagnostics: The first fault, as text.
    """

    valid: bool
    diagnostics: str = ""


def native_artifact_execution_available() -> bool:
    """Whether this install can run graphs, which every install can."""
    return True


def validate_lattice_graph(graph: str) -> None:
    """Raise a ValueError, with the line, the op and the cause, unless the text is a valid graph."""
    verified_plan(graph)


def validate_lattice_artifact(artifact: LatticeArtifact | PathLike) -> None:
    """``validate_lattice_graph`` for a record or a folder, with the weights checked against it."""
    record = artifact if isinstance(artifact, LatticeArtifact) else load_lattice_artifact(artifact)
    LatticeProgram(verified_plan(record.graph), record.weights)


def lattice_graph_status(graph: str) -> LatticeMLIRStatus:
    """``validate_lattice_graph`` as a record."""
    try:
        validate_lattice_graph(graph)
    except ValueError as error:
        return LatticeMLIRStatus(False, str(error))
    return LatticeMLIRStatus(True)


def lattice_artifact_status(artifact: LatticeArtifact | PathLike) -> LatticeMLIRStatus:
    """``validate_lattice_artifact`` as a record."""
    try:
        validate_lattice_artifact(artifact)
    except ValueError as error:
        return LatticeMLIRStatus(False, str(error))
    return LatticeMLIRStatus(True)


def lattice_graph_operation_names(graph: str) -> tuple[str, ...]:
    """The names of a valid graph's ops, in order."""
    return tuple(op.name for op in verified_plan(graph).ops)
