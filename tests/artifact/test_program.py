import errno
import os

import mlx.core as mx
import numpy as np
import pytest
from lattice_contract import LATTICE_DIALECT, dialect

from mlx_lattice import SparseTensor, artifact, ops
from mlx_lattice.artifact import LatticeArtifact, compile_lattice_artifact, lowering
from mlx_lattice.artifact.weights import StoredWeights

from support import assert_close, python, random_tensor, sites, values
from support.graphs import ACCUMULATION, F, graph, op, weights, window

RNG = np.random.default_rng(0)
REST = np.zeros((0, 3)), np.zeros(0, np.int32)
DOWN_UP = graph(
    op("conv3d", "x conv3d", f"{window(3, 2, 1)}, {ACCUMULATION}", into="z"),
    op("conv_transpose3d", "z conv3d", f"{window(3, 2, 1)}, {ACCUMULATION}"),
)


def compiled(text, stored, convention=None):
    return artifact.compile_lattice_artifact(
        artifact.LatticeArtifact(text, stored), convention=convention
    )


def test_the_torch_convention_is_dense_convolution():
    stored, x = weights(RNG), random_tensor(RNG, 30, 2, extent=3)
    x = x.replace(coords=x.coords + mx.array([0, 5, 5, 5]))
    weight = mx.array(stored["conv3d"])
    down = mx.conv3d(ops.to_dense(x, 12), weight, stride=2, padding=1)
    y = compiled(
        graph(op("conv3d", "x conv3d", f"{window(3, 2, 1)}, {ACCUMULATION}")), stored, "torch"
    )(x, *REST)
    assert sorted(sites(y)) == sites(ops.from_dense(down))
    assert_close(ops.to_dense(y, 6), down)
    z = compiled(DOWN_UP, stored, "torch")(x, *REST)
    assert sites(z) == sites(x)
    assert_close(
        values(z),
        np.array(mx.conv_transpose3d(down, weight, stride=2, padding=1))[
            tuple(np.array(sites(x)).T)
        ],
    )


def test_a_graph_that_names_no_convention_is_read_as_its_producer_meant():
    stored, x = weights(RNG), random_tensor(RNG, 9, 2)
    marked = StoredWeights(stored, {"format": "torch"})
    assert sites(compiled(DOWN_UP, marked)(x, *REST)) == sites(x)
    unset = compiled(DOWN_UP, stored)(x, *REST)
    assert sites(unset) == sites(compiled(DOWN_UP, stored, "lattice")(x, *REST)) != sites(x)


def test_any_group_size_unpacks_by_the_formula():
    codes = RNG.integers(0, 16, (2, 8))
    scales = RNG.normal(size=(2, 1))
    biases = RNG.normal(size=(2, 1))
    words = (codes << 4 * np.arange(8)).sum(1).astype(np.uint32).reshape(1, 2, 1)
    stored = weights(RNG) | {
        "linear.weight": words,
        "linear.scales": scales[None],
        "linear.biases": biases[None],
    }
    packing = "packing<int4, group_size = 5, scale_dtype = f32, mode = affine>"
    text = graph(op("linear", "f linear", result=F), result=F).replace(
        "o_i>, packing = #lattice.packing<dense>", f"o_i>, packing = #lattice.{packing}"
    )
    x = random_tensor(RNG, 4, 2)
    assert_close(compiled(text, stored)(x, *REST), values(x) @ (codes[:, :2] * scales + biases).T)


def test_every_op_of_the_contract_is_lowered():
    assert set(lowering.lowerings()) == set(LATTICE_DIALECT.ops)


def test_a_lowering_can_be_replaced_and_its_signature_is_checked(monkeypatch):
    monkeypatch.setattr(artifact.registry, "_adapters", lowering.lowerings())

    @lowering.lattice_lowering(op=dialect.softmax)
    def hardmax(x):
        return (x == x.max(axis=1, keepdims=True)).astype(x.dtype)

    @lowering.artifact_lowering(op=hardmax)
    def adapter(x, *, axis):
        return hardmax(x)

    program = compiled(graph(op("softmax", "f", "axis = 1", F), result=F), weights(RNG))
    assert program(SparseTensor([[0, 0, 0, 0]], [[1.0, 2.0]]), *REST).tolist() == [[0, 1]]
    for name, wrong in (
        ("softmax", lambda x: x),
        ("softmax", lambda x, y, *, axis: x),
        ("lattice.linear", lambda x, w, bias: x),
    ):
        with pytest.raises(ValueError, match="does not fit"):
            lowering.artifact_lowering(op=name)(wrong)
    with pytest.raises(ValueError, match="cannot take the operands"):
        lowering.lattice_lowering(op="sparse.cat")(lambda x: x)
    with pytest.raises(ValueError, match="not a lattice op"):
        lowering.artifact_lowering(op="conv4d")


def test_xdsl_is_imported_only_when_needed():
    assert python("import sys, mlx_lattice; sys.exit('xdsl' in sys.modules)").returncode == 0


@pytest.fixture
def bundle(tmp_path):
    artifact.save_lattice_artifact(tmp_path / "bundle", DOWN_UP, weights(RNG))
    return tmp_path / "bundle"


def _link_outside(path):
    path.rename(path.parent.parent / "outside")
    path.symlink_to(path.parent.parent / "outside")


ALIASES = "#a0 = [1]\n" + "".join(f"#a{i + 1} = [#a{i}, #a{i}]\n" for i in range(60))


def _with_attribute(text):
    return lambda path: path.write_text(
        DOWN_UP.replace("attributes {", f"attributes {{a = {text},")
    )


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("graph.mlir", os.remove, "graph.mlir is missing"),
        ("weights.safetensors", os.remove, "weights.safetensors is missing"),
        ("graph.mlir", lambda p: os.truncate(p, 2000), "line"),
        ("graph.mlir", lambda p: os.truncate(p, 125), "string is truncated"),
        ("graph.mlir", lambda p: os.truncate(p, 0), "ends too soon"),
        ("weights.safetensors", lambda p: os.truncate(p, p.stat().st_size - 1), "truncated"),
        ("weights.safetensors", lambda p: p.write_bytes(b"\xff" * 64), "not a safetensors file"),
        ("graph.mlir", lambda p: p.write_bytes(b"\xff\xfe"), "not UTF-8"),
        ("graph.mlir", lambda p: os.truncate(p, 2**30), "over the limit"),
        ("weights.safetensors", _link_outside, "outside the bundle"),
        ("graph.mlir", _with_attribute("[" * 10**5), "nest deeper"),
        ("graph.mlir", _with_attribute("dense<0> : tensor<99999999999xi32>"), "not supported"),
        ("graph.mlir", _with_attribute("1 : i99999999999"), "not supported"),
        ("graph.mlir", lambda p: p.write_text(ALIASES + DOWN_UP), "expands to more"),
    ],
)
def test_a_bad_bundle_is_refused(bundle, name, damage, cause):
    damage(bundle / name)
    with pytest.raises(ValueError, match=cause):
        artifact.load_lattice_program(bundle)


@pytest.mark.parametrize(
    ("call", "nth"), [("fsync", 0), ("fsync", 1), *(("replace", n) for n in range(4))]
)
def test_a_failed_save_leaves_the_earlier_bundle_whole(bundle, monkeypatch, call, nth):
    before = {p.name: p.read_bytes() for p in bundle.iterdir()}
    real = getattr(os, call)
    calls = iter(range(99))

    def failing(*arguments):
        if next(calls) == nth:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(os, call, failing)
    with pytest.raises(OSError, match="No space"):
        artifact.save_lattice_artifact(bundle, DOWN_UP + "// changed", weights(RNG))
    assert {p.name: p.read_bytes() for p in bundle.iterdir()} == before


def test_saving_verifies_the_graph(tmp_path):
    with pytest.raises(ValueError, match="line 1"):
        artifact.save_lattice_artifact(tmp_path / "bundle", "nonsense")
    assert not list(tmp_path.iterdir())


def test_a_graph_of_too_many_tokens_is_refused_before_it_is_parsed(monkeypatch):
    monkeypatch.setattr("mlx_lattice.artifact.reader.read_plan", None)
    with pytest.raises(ValueError, match="limit of 262144 tokens"):
        compile_lattice_artifact(LatticeArtifact("a = b\n" * 100_000, {}))
