"""``export``, and ``artifact inspect | verify | run``."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn

from .. import artifact, training
from ..artifact.arguments import physical_coords
from ..core.tensor import SparseTensor
from ..core.window import CONVENTIONS
from ..io.storage import encode_tensors, load_tensors, write_bytes
from ..training.labelling.labeller import file_checksum
from ..training.loop.checkpoints import WEIGHTS, write_json
from ..training.runs.run import SCHEMA
from ..training.scans.schema import schema_record
from .options import add_output, check_output, command


def register(commands: Any) -> None:
    parser = command(commands, "export", _export)
    parser.add_argument("folder", type=Path, metavar="RUN", help="a folder written by train")
    add_output(parser, "BUNDLE", "the artifact folder to write")
    parser.add_argument("--bits", type=int, choices=(4, 8), help="pack the weights")
    parser.add_argument(
        "--best", action="store_true", help="take the weights that scored best on --val"
    )

    group = commands.add_parser("artifact", help="Inspect, verify or run a lattice artifact.")
    actions = group.add_subparsers(title="actions", metavar="ACTION", required=True)
    for name, run in (("inspect", _inspect), ("verify", _verify), ("run", _run)):
        parser = command(actions, name, run)
        parser.add_argument(
            "bundle",
            type=Path,
            metavar="BUNDLE",
            help="a folder with graph.mlir and weights.safetensors",
        )
    parser.add_argument(
        "inputs", type=Path, metavar="INPUTS", help="a safetensors file, keyed by input name"
    )
    add_output(parser, "OUT", "the safetensors file to write")
    parser.add_argument(
        "--convention", choices=CONVENTIONS, help="by default, what the bundle says"
    )


def _export(arguments: argparse.Namespace) -> None:
    """Turn a run into a lattice artifact.

    The graph takes voxels and gives class scores. schema.json beside it says how to make the
    voxels.
    """
    run = training.Run.open(arguments.folder)
    check_output(arguments)
    model = run.model(best=arguments.best)
    if arguments.bits:
        mlx.nn.quantize(model, bits=arguments.bits)
    example = SparseTensor([[0, i, 0, 0] for i in range(3)], mx.ones((3, len(run.schema.mean))))
    artifact.export_lattice_artifact(model, example, arguments.out)
    record = schema_record(run.schema, run.version)
    if run.version > 1:
        record["weights_sha256"] = file_checksum(arguments.out / WEIGHTS)
        record["missing"] = run.settings.ignore_label or 0
    write_json(arguments.out / SCHEMA, record, run.version)
    print(f"Wrote {arguments.out}")


def _inspect(arguments: argparse.Namespace) -> None:
    """List an artifact's inputs, outputs, ops and weights."""
    program = artifact.load_lattice_program(arguments.bundle)
    plan = program.plan
    print(f"IR version {plan.ir_version}")
    for title, values in (("inputs", plan.args), ("outputs", plan.outputs)):
        print(f"{title}:", *(f"  {v.abi_name!r} ({v.role}): {v.type}" for v in values), sep="\n")
    print(
        "ops:",
        *(f"  {count} x {name}" for name, count in Counter(op.name for op in plan.ops).items()),
        sep="\n",
    )
    print(
        f"weights: {len(program.weights)} arrays, "
        f"{sum(w.nbytes for w in program.weights.values()):,} bytes"
    )


def _verify(arguments: argparse.Namespace) -> None:
    """Check an artifact's graph, and its weights against the graph."""
    artifact.validate_lattice_artifact(arguments.bundle)
    print(f"{arguments.bundle} is valid")


def _run(arguments: argparse.Namespace) -> None:
    """Run an artifact on plain tensors.

    A sparse output N is written as N.coords (physical), N.features and N.active.
    """
    if arguments.out.suffix not in ("", ".safetensors"):
        raise ValueError(f"the output is a safetensors file; do not name it {arguments.out.name}")
    check_output(arguments)
    program = artifact.load_lattice_program(arguments.bundle, arguments.convention)
    results = program(**load_tensors(arguments.inputs)[0])
    written: dict[str, mx.array] = {}
    for output, value in zip(
        program.plan.outputs, results if isinstance(results, tuple) else [results]
    ):
        if isinstance(value, SparseTensor):
            parts = {
                "coords": physical_coords(value.coordinates)[: len(value.coordinates)],
                "features": value.values,
                "active": value.active_rows,
            }
            written |= {f"{output.abi_name}.{part}": array for part, array in parts.items()}
        else:
            written[output.abi_name] = value
    write_bytes(arguments.out, encode_tensors(written))
    print(f"Wrote {', '.join(written)} to {arguments.out}")
