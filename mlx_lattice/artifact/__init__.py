"""Read, verify, run and export lattice bundles: ``graph.mlir`` and ``weights.safetensors``."""

from . import lowering
from .bundle import LatticeArtifact, load_lattice_artifact, save_lattice_artifact
from .export import export_lattice_artifact
from .plan import PlanArgument, PlanOperation, PlanOutput, RuntimePlan
from .program import LatticeProgram, compile_lattice_artifact, load_lattice_program
from .status import (
    LatticeMLIRStatus,
    lattice_artifact_status,
    lattice_graph_operation_names,
    lattice_graph_status,
    native_artifact_execution_available,
    validate_lattice_artifact,
    validate_lattice_graph,
)

__all__ = [
    "LatticeArtifact",
    "LatticeMLIRStatus",
    "LatticeProgram",
    "PlanArgument",
    "PlanOperation",
    "PlanOutput",
    "RuntimePlan",
    "compile_lattice_artifact",
    "export_lattice_artifact",
    "lattice_artifact_status",
    "lattice_graph_operation_names",
    "lattice_graph_status",
    "load_lattice_artifact",
    "load_lattice_program",
    "lowering",
    "native_artifact_execution_available",
    "save_lattice_artifact",
    "validate_lattice_artifact",
    "validate_lattice_graph",
]
