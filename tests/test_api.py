"""The surface of the published package, read from its specification."""

import ast
import importlib
import inspect
import re

import pytest

import mlx_lattice
from mlx_lattice import artifact, core, nn, ops

from support import SHARED, needs_shared

NOT_WANTED = {
    "KernelRelation",
    "lattice_opt",
}  # a constructor and an argument that expose internals
OWNERS = ops, nn, core, artifact, core.CoordinateManager, core.SparseTensor, mlx_lattice


def specified():
    """(name, argument text) of each signature in a table's first column or a heading."""
    lines = (SHARED / "spec/api.md").read_text().splitlines() if SHARED.is_dir() else []
    found = []
    for line in lines:
        cell = (
            line.split("|")[1]
            if line.startswith("| `")
            else line
            if line.startswith(("### `", "`quantize_weight"))
            else ""
        )
        waiting = []
        for name, arguments in re.findall(r"`(\w+)(\([^`]*\))?`", cell.partition(" packs ")[0]):
            waiting.append(name)
            if arguments:
                # In a list of members, only the last is a method.
                found += [
                    (n, arguments if n == name or not hasattr(core.SparseTensor, n) else None)
                    for n in waiting
                ]
                waiting = []
        found += [(name, None) for name in waiting]
    return [pair for pair in found if pair[0] not in NOT_WANTED] or [("absent", None)]


@needs_shared
@pytest.mark.parametrize(("name", "arguments"), specified(), ids=[name for name, _ in specified()])
def test_name_arguments_and_defaults(name, arguments):
    candidates = [(owner, getattr(owner, name)) for owner in OWNERS if hasattr(owner, name)]
    assert candidates
    if arguments is None:
        return
    wanted = ast.parse(f"def f{arguments}: ...").body[0].args
    by_key = arguments.startswith(("(key", "(source, target)")) and hasattr(
        core.CoordinateManager, name
    )
    target = getattr(core.CoordinateManager, name) if by_key else candidates[0][1]
    ours = {key: p for key, p in inspect.signature(target).parameters.items() if key != "self"}
    assert list(ours)[: len(wanted.args)] == [a.arg for a in wanted.args]
    assert all(ours[a.arg].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD for a in wanted.args)
    defaults = (
        [None] * (len(wanted.args) - len(wanted.defaults)) + wanted.defaults + wanted.kw_defaults
    )
    for argument, default in zip(wanted.args + wanted.kwonlyargs, defaults):
        if argument.arg not in NOT_WANTED:
            parameter = ours.pop(argument.arg)
            assert default is None or parameter.default == ast.literal_eval(default)
    assert all(
        p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        for p in ours.values()
    )


def test_the_exports_that_the_specification_lists_in_prose():
    shared = "build_point_voxel_map build_sparse_alignment child_coords_from_indices "
    shared += "interpolate_point_features occupancy_downsample occupancy_expand"
    records = "CoordinateOrdering CoordinateSet OccupancyExpansion SparseAlignment "
    records += "SparseOccupancy SparseQuantization"
    for module, names in {
        "": "SparseTensor SparseTensorComponents QuantizedWeight quantize_weight "
        "dequantize_weight __version__ core ops nn artifact",
        ".core": "KernelRelation Triple QuantizedWeightLayout triple quantize_weight "
        f"dequantize_weight {shared} {records}",
        ".ops": f"{shared} {records}",
        ".core.tensor": "SparseTensor",
        ".core.coords": "CoordinateManager CoordinateMapKey union_coords",
        ".core.types": "Triple triple",
        ".ops.tensor": "cat prune sparse_add topk_rows",
    }.items():
        assert set(names.split()) <= set(dir(importlib.import_module(f"mlx_lattice{module}")))
    assert set(mlx_lattice.backend_info()["capabilities"]) == {"cpu", "metal", "mlir"}
