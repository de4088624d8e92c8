import json

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor
from mlx_lattice.artifact import load_lattice_program

from support import SHARED, count, f64, needs_shared

pytestmark = needs_shared

# These store logical input coordinates, at this stride.
LOGICAL = dict.fromkeys(
    (
        "pool_transpose",
        "trilinear_upsample",
        "target_transpose_convolution",
        "generative_transpose_convolution",
    ),
    (2, 1, 1),
)


def cases(suite):
    manifest = SHARED / "conformance" / suite / "manifest.json"
    listed = (
        json.loads(manifest.read_text())["cases"] if manifest.exists() else [{"name": "absent"}]
    )
    return [
        pytest.param(SHARED / "conformance" / suite / case["name"], case, id=case["name"])
        for case in listed
    ]


def check(program, results, folder, case, logical=False):
    expected = mx.load(str(folder / "expected.safetensors"))
    for output, got in zip(
        program.plan.outputs, results if isinstance(results, tuple) else [results]
    ):
        name = output.abi_name
        if isinstance(got, SparseTensor):
            rows, name = count(got), f"{name}.features"
            coords = np.array(got.coords)[:rows] * (1 if logical else (1, *got.stride))
            assert rows == expected[f"{output.abi_name}.active"].item()
            assert coords.tolist() == expected[f"{output.abi_name}.coords"].tolist()[:rows]
            got, want = got.feats[:rows], expected[name][:rows]
        else:
            want = expected[name]
        assert got.dtype == want.dtype
        np.testing.assert_allclose(f64(got), f64(want), rtol=case["rtol"], atol=case["atol"])


@pytest.mark.parametrize(("folder", "case"), cases("golden"))
def test_golden(backend, folder, case):
    program = load_lattice_program(folder)
    check(program, program(**mx.load(str(folder / "inputs.safetensors"))), folder, case)


@pytest.mark.parametrize("convention", [None, "lattice", "torch"])
@pytest.mark.parametrize(("folder", "case"), cases("cuda"))
def test_cuda(lazy_backend, folder, case, convention):
    program = load_lattice_program(folder, convention)
    inputs = mx.load(str(folder / "inputs.safetensors"))
    if stride := LOGICAL.get(case["name"]):
        with pytest.raises(ValueError, match="not divisible"):
            program(**inputs)
        coords, feats, active = (inputs.pop(arg.abi_name) for arg in program.plan.args[:3])
        results = program(SparseTensor(coords, feats, stride, active_rows=active), **inputs)
    else:
        results = program(**inputs)
    check(program, results, folder, case)
