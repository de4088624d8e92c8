"""MLX runs some ops on a CPU that it refuses on a GPU. No graph of ours may hold one."""

from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest

import mlx_lattice
from mlx_lattice import events
from mlx_lattice.kernels import FLOATS, autodiff, every_variant, runner
from mlx_lattice.kernels.backends import portable
from mlx_lattice.kernels.backends.metal import checked
from mlx_lattice.kernels.backends.metal.probes import probes
from mlx_lattice.validation.cases import cases

import emulator
from support.metal import fresh_kernels  # noqa: F401

CPU_ONLY = {"SVD", "QRF", "Inverse", "Cholesky", "Eig", "Eigh", "LUF"}
PRODUCTS = {"Matmul", "AddMM", "GatherMM"}


def refused(function, *arrays):
    """The nodes of the function's graph that a GPU would refuse."""
    records, found, gradients = [], set(), []

    def with_its_gradient(call):
        """MLX cannot export a node that has rules, so each rule's graph is laid out beside it."""
        rules, operands = autodiff._opened(call)
        output = rules.forward(*operands)
        try:
            with patch.object(autodiff, "_differentiable", autodiff._forward):
                gradients.extend(g for g in rules.vjp(output, output, *operands) if g is not None)
        except ValueError as error:  # a rule that only chains other kernels' rules
            assert "Not implemented for CustomKernel" in str(error)
        return output

    def traced(*given):
        with patch.object(autodiff, "_differentiable", with_its_gradient):
            results = function(*given)
        return *(results if isinstance(results, tuple) else [results]), *gradients

    mx.export_function(records.append, traced, *arrays or [mx.array(0)])
    for node in (record for record in records if record["type"] == "primitive"):
        name, result = node["name"], node["outputs"][0][2]
        types = [dtype for _, _, dtype in node["inputs"] + node["outputs"]]
        if (
            name in CPU_ONLY
            or mx.float64 in types
            or (name.startswith("Scatter") and result.size == 8)
            or (name in PRODUCTS and not mx.issubdtype(result, mx.inexact))
        ):
            found.add(name)
    return found


@pytest.fixture(params=["portable", "metal"])
def gpu_backend(request):
    """Metal's launches become nodes, as on a Mac, and are never run."""
    with (
        patch.object(mx.fast, "metal_kernel", emulator.REAL_KERNEL),
        patch.object(checked, "compare", lambda *variants: None),
        mlx_lattice.use_backend(request.param),
    ):
        yield request.param


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x.astype(mx.int64).at[mx.array([0])].add(1), "Scatter"),
        (lambda x: x.astype(mx.float64, stream=mx.cpu), "AsType"),
        (lambda x: mx.linalg.inv(x, stream=mx.cpu), "Inverse"),
    ],
)
def test_the_walk_finds_each_kind(function, name):
    assert refused(function, mx.eye(2)) == {name}


def test_every_op_and_its_gradient(gpu_backend, dtype):
    for case in cases():
        arrays = [array.astype(dtype) for array in case.arrays]
        assert refused(case.sparse, *arrays) == set(), case.name


def test_every_kernel(gpu_backend):
    for variant in (v for dtype in FLOATS for v in every_variant(dtype, [8])):
        if variant.name == "segmented_mm":  # MLX cannot export it; its operands are float32
            continue
        kernel = runner(variant) if gpu_backend == "metal" else getattr(portable, variant.kernel)
        for operands in probes(variant):
            assert refused(lambda _, k=kernel, o=operands: k(*o)) == set(), variant


@pytest.mark.parametrize("kind", [mx.int64, mx.uint64, mx.int32, mx.bool_])
def test_matrices_of_integers(gpu_backend, kind):
    matrix = events.CSR(([1, 1, 1], [2, 2, 0], [0, 2, 3]), shape=(2, 3))

    def everything(data):
        held = matrix.with_data(data)
        return held.todense(), held.T.todense(), held.tocsc().data, held @ mx.ones(3)

    assert refused(everything, mx.ones(3, kind)) == set()


def test_wide_integers_are_summed_exactly():
    data = np.array([2**60, 1, -(2**62), 5], np.int64)
    matrix = events.CSR((data, [2, 2, 1, 0], [0, 2, 4]), shape=(2, 3))
    assert matrix.todense().tolist() == [[0, 0, 2**60 + 1], [5, -(2**62), 0]]
    assert matrix.T.todense().tolist() == matrix.todense().T.tolist()
