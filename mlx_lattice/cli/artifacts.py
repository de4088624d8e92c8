"""``export``, and ``artifact inspect | verify | run``."""

import argparse
from collections import Counter

import mlx.core as mx

from .. import artifact, training
from ..artifact.arguments import physical_coords
from ..core.tensor import SparseTensor
from ..storage.files import write_bytes
from ..storage.records import encode_tensors, load_tensors
from .options import check_output


def export_command(arguments: argparse.Namespace) -> None:
    run = training.Run.open(arguments.folder)
    check_output(arguments)
    run.export(arguments.out, bits=arguments.bits, best=arguments.best)
    print(f"Wrote {arguments.out}")


def inspect_command(arguments: argparse.Namespace) -> None:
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


def verify_command(arguments: argparse.Namespace) -> None:
    artifact.validate_lattice_artifact(arguments.bundle)
    print(f"{arguments.bundle} is valid")


def run_command(arguments: argparse.Namespace) -> None:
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
