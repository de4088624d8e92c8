"""One case per rule. Each edits a valid graph, and must fail for that rule's own reason."""

import mlx.core as mx
import numpy as np
import pytest
from lattice_contract import DIALECT_SCHEMA_DIGEST

from mlx_lattice import SparseTensor, artifact, quantize_weight

from support.graphs import (
    ACCUMULATION,
    COORDS,
    COUNT,
    TYPES,
    F,
    S,
    graph,
    op,
    triple,
    weights,
    window,
)

H, S16 = F.replace("f32", "f16"), S.replace("f32", "f16")
EPS = "eps = 0.001 : f32"
GRID = "voxel_size = array<f64: 1.0, 1.0, 1.0>, origin = array<f64: 0.0, 0.0, 0.0>"
KERNEL, DILATION = triple("kernel_size", 3), triple("dilation", 1)
FILLS = "lhs_fill = 0.0 : f32, rhs_fill = 0.0 : f32"
JOIN = "join = #lattice.join<inner>"


def dense(name, operands, attributes=""):
    return graph(op(name, operands, attributes, F), result=F)


CONV = graph(op("conv3d", "x conv3d bias", f"{window()}, {ACCUMULATION}"))
SUBM = graph(op("subm_conv3d", "x conv3d", f"{KERNEL}, {DILATION}, {ACCUMULATION}"))
GENERATIVE = graph(
    op(
        "generative_conv_transpose3d",
        "x conv3d",
        f"{KERNEL}, {triple('stride', 1)}, {ACCUMULATION}",
    )
)
TARGET = graph(op("target_conv3d", "x x conv3d", f"{window()}, {ACCUMULATION}"))
WITH = graph(op("sparse.with_features", "x f"))
REINDEX = graph(op("sparse.reindex", "x x", "fill = 0xFF800000 : f32"))
CAT = graph(op("sparse.cat", "x x", JOIN))
POOL = op("pool3d", "x", f"mode = #lattice.pool_mode<sum>, {window(2, 2)}", into="z")
ADD = graph(POOL, op("sparse.binary", "x x", f"op = #lattice.binary_op<add>, {JOIN}, {FILLS}"))
GLOBAL = dense("global_pool", "x", "mode = #lattice.pool_mode<sum>, batch_size = -1")
VOXELIZE = graph(
    op(
        "voxelize",
        "p f i n",
        f"{GRID}, reduction = #lattice.voxel_reduction<sum>, {triple('stride', 1)}",
    )
)
DEVOXELIZE = dense(
    "devoxelize", "p x i n", f"{GRID}, interpolation = #lattice.point_interpolation<linear>"
)
LINEAR, EMBEDDING = dense("linear", "f linear bias"), dense("embedding_lookup", "i embedding")
NORM = dense("batch_norm", "f channel bias channel channel", EPS)
LAYER_NORM = dense("layer_norm", "f channel bias", EPS)
RMS_NORM = dense("rms_norm", "f channel", EPS)
EXP, SOFTMAX = dense("elementwise", "f", 'kind = "exp"'), dense("softmax", "f", "axis = -1")
RELU = dense(
    "activation", "f",
    "kind = #lattice.activation<relu>, approximate = #lattice.gelu_approx<none>, alpha = 0.5 : f32, "
    "beta = 1.0 : f32, threshold = 2.0 : f32",
)  # fmt: skip
INT4 = "packing<int4, group_size = 32, scale_dtype = f32, mode = affine>"
PACKED = CONV.replace("packing<dense>", INT4, 1)
FUNCTION = CONV[CONV.index("func.func") : CONV.rindex("}")]
BODY = FUNCTION[FUNCTION.index("{") :]


def result(text, new):
    """The graph with another type for %y."""
    old = S if f"return %y : {S}" in text else F
    text = text.replace(f"-> {old} {{", f"-> {new} {{").replace(
        f"-> {old}\nreturn", f"-> {new}\nreturn"
    )
    return text.replace(f"%y : {old}", f"%y : {new}")


def swap(text, index, new):
    """The graph with another value as an operand of its last op."""
    line = next(line for line in text.splitlines() if line.startswith("%y"))
    head, _, tail = line.partition(" : (")
    name, rest = head.split(" ", 3)[2:]
    names = [n.strip("% ") for n in rest.partition("{")[0].split(",")]
    names[index : index + 1] = new.split()
    attributes = rest.partition("{")[2].rstrip("} ")
    return text.replace(
        line,
        op(name.removeprefix("lattice."), " ".join(names), attributes, tail.partition(") -> ")[2]),
    )


def argument(text, name, new):
    """The graph with a further argument %{name}2, used in place of %{name} by its last op."""
    line = next(line for line in text.splitlines() if line.startswith("%y"))
    changed = line.replace(f"%{name}", f"%{name}2", 1).replace(TYPES[name], new, 1)
    text = text.replace(line, changed).replace("@forward(", f"@forward(%{name}2: {new}, ")
    return text.replace("input_names = [", 'input_names = ["more", ').replace(
        "input_roles = [", 'input_roles = ["tensor", '
    )


MAKE = graph(
    op("sparse.make", "c f n", f"{triple('stride', 1)}, coord_order = #lattice.coord<batch_x_y_z>")
)

RULES = [
    # The module.
    (CONV.replace("ir_version = 2", "ir_version = 1"), "ir_version must be 2"),
    (CONV.replace("lattice.ir_version = 2,", ""), "ir_version is missing"),
    (CONV.replace(DIALECT_SCHEMA_DIGEST, "abc"), "schema_digest must be"),
    (CONV.replace('"weights.safetensors"', '"../w"'), "weight_file must be"),
    (CONV.replace(FUNCTION, FUNCTION + FUNCTION.replace("forward", "other")), "exactly one func.func"),
    (CONV.replace(FUNCTION, ""), "exactly one func.func"),
    (CONV.replace("@forward", "@main"), "named @forward"),
    (CONV.replace(FUNCTION, f"func.func private @forward({F}) -> {F}\n"), "body of one block"),
    (CONV.replace(f"return %y : {S}", f"return %y : {S}\n^next:\nreturn %y : {S}"), "body of one block"),
    (CONV.replace(f") -> {S} {{", ") {").replace(f"return %y : {S}", "return"), "must have a result"),
    (CONV.replace('lattice.output_names = ["y"], ', ""), "output_names is missing"),
    (CONV.replace(', "indices"', ""), "must have 5 entries"),
    (CONV.replace('"indices"', "7"), "must be a string"),
    (CONV.replace('"indices"', '""'), "empty or repeated name"),
    (CONV.replace('"indices"', '"points"'), "empty or repeated name"),
    (CONV.replace('"tensor"]', '"vector"]'), "role of 'indices' must be one of"),
    (CONV.replace("return", "func.call @other() : () -> ()\nreturn"), "only lattice ops"),
    (CONV.replace("lattice.conv3d", "lattice.conv4d"), "lattice.conv4d is not registered"),
    (CONV.replace(f"return %y : {S}\n", ""), "must end with a return"),
    (graph(op("sparse.with_features", "z f"), POOL), "used before it is defined"),
    (graph(op("sparse.with_features", "z f")), "not defined"),
    (graph(POOL, POOL, op("sparse.with_features", "z f")), "already defined"),
    (WITH.replace(f"({S}, {F})", f"({S}, {H})"), "used with type"),
    (WITH.replace(f"-> {S} {{", f"-> {S16} {{"), "differ from the signature"),
    # Any op.
    (swap(CONV, 2, "bias bias"), "takes 2 or 3 operands, got 4"),
    (CONV.replace("%y =", "%y, %z =").replace(f"-> {S}\nreturn", f"-> ({S}, {S})\nreturn"), "has 1 results, got 2"),
    (swap(CONV, 0, "f"), "input must be a sparse_tensor"),
    (swap(CONV, 1, "f"), "weight must be a weight"),
    (result(CONV, F), "result must be a sparse_tensor"),
    (CONV.replace(f"{DILATION}, ", ""), "'dilation' is missing"),
    (NORM.replace(EPS, "eps = 0.25"), "eps must be a float with ': f32'"),
    (CONV.replace(KERNEL, "kernel_size = [3, 3, 3]"), "must be an array<i64>"),
    (SOFTMAX.replace("axis = -1", "axis = -1 : i32"), "must be an i64"),
    (CAT.replace("join<inner>", "join<cross>"), "join must be one of inner"),
    (CAT.replace("lattice.join<inner>", "lattice.pool_mode<sum>"), "must be a #lattice.join"),
    (CONV.replace(KERNEL, triple("kernel_size", 3, 3)), "three entries"),
    (CONV.replace(window(), window(k=0)), "kernel_size must be from 1"),
    (CONV.replace(window(), window(s=0)), "stride must be from 1"),
    (CONV.replace(window(), window(d=-1)), "dilation must be from 1"),
    (CONV.replace(window(), window(p=-1)), "padding must be from 0"),
    (CONV.replace(window(), window(k=10**6)), "the limit is 32768"),
    (VOXELIZE.replace("f64: 1.0,", "f64: 0.0,"), "voxel_size must be positive"),
    (NORM.replace("0.001", "0.0"), "eps must be positive"),
    (CONV.replace("rank = 3", "rank = 2"), "a sparse type must be"),
    (CONV.replace("row_channel", "channel_row"), "a sparse type must be"),
    (CONV.replace(ACCUMULATION, f"{ACCUMULATION}, groups = 2"), "does not take the attribute 'groups'"),
    # Op by op.
    (CONV.replace('storage_key = "bias"', 'storage_key = ""'), "storage_key is empty"),
    (CONV.replace("conv3d, f32", "conv3d, i8"), "only a packed weight may be i8"),
    (CONV.replace("weight<linear", "weight<lstm"), "family must be one of"),
    (CONV.replace("<linear_o_i>", "<bias_c>"), "family linear has layout linear_o_i"),
    *((CONV.replace(f"{layout}>, packing = #lattice.packing<dense>", f"{layout}>, packing = #lattice.{INT4}"), "cannot be packed")
      for layout in ("embedding_n_c", "channel_c", "bias_c")),
    (PACKED.replace("group_size = 32", "group_size = 0"), "group_size must be positive"),
    (PACKED.replace("scale_dtype = f32", "scale_dtype = bf16"), "scale_dtype must be"),
    (PACKED.replace("mode = affine", "mode = mxfp4"), "mode must be affine"),
    (argument(MAKE, "c", "tensor<?x3xi32>"), r"coords must be a rank-2 \[\*, 4\]"),
    (argument(MAKE, "c", "tensor<?x4xi64>"), "coords must be .* of i32"),
    (argument(MAKE, "f", "tensor<?xf32>"), "features must be a rank-2"),
    (argument(MAKE, "n", "tensor<2xi32>"), r"active must be a rank-1 \[1\]"),
    (MAKE.replace(COORDS, "tensor<5x4xi32>").replace(F, "tensor<6x2xf32>"), "equal row counts"),
    (MAKE.replace("coord<batch_x_y_z>", "coord<x_y_z_batch>"), "coord_order must be one of"),
    (result(MAKE, S16), "features and result must have one dtype"),
    (argument(WITH, "f", "tensor<?x2x2xf32>"), "features must be a rank-2"),
    (result(WITH, S16), "features and result must have one dtype"),
    (result(REINDEX, S16), "input and result must have one dtype"),
    (result(CAT, S16), "lhs and rhs and result must have one dtype"),
    (swap(CONV, 1, "linear"), "weight must be of family conv3d"),
    (swap(CONV, 2, "channel"), "bias must be of family bias"),
    (CONV.replace("canonical_f32", "fast"), "accumulation must be"),
    (SUBM.replace(KERNEL, triple("kernel_size", 3, 2, 3)), "must be odd"),
    *((text.replace(ACCUMULATION, f"{ACCUMULATION}, {triple(name, 1)}"), f"does not take the attribute '{name}'")
      for text, name in ((SUBM, "stride"), (SUBM, "padding"), (GENERATIVE, "padding"), (GENERATIVE, "dilation"))),
    (GLOBAL.replace("batch_size = -1", "batch_size = -2"), "batch_size must be from -1"),
    *((result(text, "tensor<?xf32>"), "result must be a rank-2") for text in (GLOBAL, DEVOXELIZE, LINEAR, RELU, NORM, EXP, SOFTMAX, EMBEDDING)),
    *((result(text, H), "result must have one dtype") for text in (GLOBAL, DEVOXELIZE, LINEAR, RELU, NORM, LAYER_NORM, RMS_NORM, EXP, SOFTMAX)),
    *((argument(text, "f", "tensor<?xf32>"), "must be a rank-2") for text in (VOXELIZE, LINEAR, RELU, RMS_NORM, SOFTMAX)),
    *((argument(text, name, new), cause) for text in (VOXELIZE, DEVOXELIZE) for name, new, cause in (
        ("p", "tensor<?x2xf32>", r"points must be a rank-2 \[\*, 3\]"), ("p", "tensor<?x3xi32>", "points must be .* f16 or f32"),
        ("i", "tensor<?xf32>", "batch_indices must be"), ("n", "tensor<1xf32>", "active_rows must be"))),
    (result(VOXELIZE, S16), "features and result must have one dtype"),
    (VOXELIZE.replace(TYPES["p"], "tensor<5x3xf32>").replace(F, "tensor<6x2xf32>"), "equal row counts"),
    (swap(LINEAR, 1, "embedding"), "weight must be of family linear"),
    (swap(LINEAR, 2, "channel"), "bias must be of family bias"),
    *((swap(NORM, i, "bias"), f"{role} must be of family channel") for i, role in ((1, "scale"), (3, "mean"), (4, "var"))),
    (swap(LAYER_NORM, 2, "channel"), "bias must be of family bias"),
    (RELU.replace("alpha = 0.5", "alpha = -0.5"), "alpha must be 0 or more"),
    (RELU.replace("beta = 1.0", "beta = 0.0"), "beta must be positive"),
    (argument(EXP, "f", "tensor<?x2xi32>"), "input must be .* f16 or f32"),
    (EXP.replace('"exp"', '"log"'), "kind must be"),
    (SOFTMAX.replace("axis = -1", "axis = 0"), "axis must be -1 or 1"),
    (swap(EMBEDDING, 0, "f"), "input must be a rank-1"),
    (swap(EMBEDDING, 1, "linear"), "weight must be of family embedding"),
    # Strides.
    (GENERATIVE.replace(f"{triple('stride', 1)}, acc", f"{triple('stride', 2)}, acc"), "divisible"),
    (TARGET.replace(window(), window(s=2)), r"target must have stride \(2, 2, 2\)"),
    (swap(ADD, 1, "z"), r"rhs must have stride \(1, 1, 1\)"),
]  # fmt: skip


@pytest.mark.parametrize(("text", "cause"), RULES, ids=[cause for _, cause in RULES])
def test_rule(text, cause):
    with pytest.raises(ValueError, match=rf"graph.mlir line \d+.*{cause}"):
        artifact.validate_lattice_graph(text)
    assert not artifact.lattice_graph_status(text).valid


def test_the_unedited_graphs_are_valid():
    for text in (
        CONV, SUBM, GENERATIVE, TARGET, WITH, REINDEX, CAT, ADD, GLOBAL, VOXELIZE, DEVOXELIZE, LINEAR,
        EMBEDDING, NORM, LAYER_NORM, RMS_NORM, EXP, SOFTMAX, RELU, MAKE,
    ):  # fmt: skip
        record = artifact.LatticeArtifact(text, weights(np.random.default_rng(0)))
        assert artifact.lattice_artifact_status(record) == artifact.LatticeMLIRStatus(True)


def test_an_error_names_the_line_and_the_op():
    with pytest.raises(ValueError, match=r"^graph.mlir line 15, lattice.conv3d: accumulation"):
        artifact.validate_lattice_graph(CONV.replace("canonical_f32", "fast"))


def test_the_rest_of_mlir_syntax_is_accepted():
    decompose = (
        f"%0:3 = lattice.sparse.decompose %x : {S} -> ({COORDS}, {F}, {COUNT}) loc(#here) // parts"
    )
    text = graph(decompose, f"%y = lattice.softmax %0#1 {{axis = 1 : i64}} : ({F}) -> !F", result=F)
    text = (
        text.replace("return", "func.return")
        .replace("<dense>", '<"dense">')
        .replace("module attributes {", "module attributes {by = 2.5e-01,")
    )
    names = artifact.lattice_graph_operation_names(f'!F = {F}\n#here = loc("a.py":1:2)\n{text}')
    assert names[-2:] == ("lattice.sparse.decompose", "lattice.softmax")


def packed(dtype=mx.float32, inputs=2):
    weight = quantize_weight(mx.ones((2, 3, 3, 3, inputs), dtype), group_size=32)
    return {f"conv3d.{part}": getattr(weight, part) for part in ("weight", "scales", "biases")}


@pytest.mark.parametrize(
    ("text", "changed", "cause"),
    [
        (CONV, {"bias": None}, "storage key 'bias' is absent"),
        (CONV, {"conv3d": mx.ones((2, 3, 3, 3, 5))}, "expects 5 input channels"),
        (CONV, {"conv3d": mx.ones((8, 2, 2))}, "27 taps"),
        (CONV, {"conv3d": mx.ones((2, 9, 3, 1, 2))}, r"weight's kernel is \(9, 3, 1\)"),
        (CONV, {"bias": mx.ones(3)}, "bias must have length 2"),
        (CONV, {"bias": mx.ones((1, 2))}, "not its layout's"),
        (CONV, {"bias": mx.ones(2, mx.float16)}, "declared f32 but stored"),
        (
            CONV.replace("conv3d, f32", "conv3d, f16"),
            {"conv3d": mx.ones((2, 3, 3, 3, 2), mx.float16)},
            "weight and the features",
        ),
        (NORM, {"channel": mx.ones(3)}, "scale must have length 2"),
        (LINEAR, {"linear": mx.ones((3, 2)), "bias": mx.ones(3)}, "3 channels, but is declared"),
        (PACKED, packed(mx.float16), "must be scale_dtype f32"),
        (PACKED, packed(inputs=40), "packed weight must be uint32 of shape"),
    ],
)
def test_a_wrong_weight_fails_on_loading(text, changed, cause):
    stored = {
        k: v for k, v in (weights(np.random.default_rng(0)) | changed).items() if v is not None
    }
    with pytest.raises(ValueError, match=rf"line \d+, lattice.*{cause}"):
        artifact.validate_lattice_artifact(artifact.LatticeArtifact(text, stored))


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"points": None}, "'points' is missing"),
        ({"other": [1]}, "'other' is unknown"),
        ({"x_features": np.ones((2, 3))}, "'x_features' must be tensor"),
        ({"x_features": np.ones((2, 2), np.float16)}, "'x_features' must be tensor"),
        ({"x_features": np.ones((3, 2))}, "one row per coordinate"),
        ({"x_active": [3]}, "active_rows must be from 0 to 2"),
        ({"x_coords": np.zeros((2, 4), int)}, "is repeated"),
        ({"x_coords": np.eye(2, 4, dtype=int) * 2**40}, "range of int32"),
    ],
)
def test_a_wrong_argument_fails_on_calling(changed, cause):
    program = artifact.compile_lattice_artifact(
        artifact.LatticeArtifact(WITH, weights(np.random.default_rng(0)))
    )
    valid = {
        "x_coords": np.eye(2, 4, dtype=int),
        "x_features": np.ones((2, 2)),
        "x_active": [2],
        "points": np.ones((2, 3)),
        "indices": [0, 1],
    }
    assert program(*valid.values()).shape == (2, 2)
    with pytest.raises(ValueError, match="surplus"):
        program(*valid.values(), [1])
    with pytest.raises(ValueError, match=cause):
        program(**{k: v for k, v in (valid | changed).items() if v is not None})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('output_roles = ["sparse_tensor"]', 'output_roles = ["tensor"]'),
        ('"sparse_active", "tensor"', '"tensor", "sparse_active"'),
        ("@bias", "@linear"),
        ("conv3d, f32", "conv3d, i4"),
        ("conv3d, f32", "conv3d, i8"),
        (f"return %y : {S}\n}}\n}}", f'return %y : {S} loc(#l2)\n}} loc(#l1)\n}} loc(#l1)\n#l1 = loc("a":1:2)\n#l2 = loc(callsite(#l1 at #l1))'),
    ],
)  # fmt: skip
def test_what_the_published_verifier_lets_pass_runs_the_same(old, new):
    assert old in PACKED
    stored = weights(np.random.default_rng(0)) | packed()
    call = np.eye(2, 4, dtype=int), np.ones((2, 2)), [2], np.ones((2, 3)), [0, 1]
    got, want = (
        artifact.compile_lattice_artifact(
            artifact.LatticeArtifact(text, stored), convention="lattice"
        )(*call)
        for text in (PACKED.replace(old, new), PACKED)
    )
    assert got.feats.tolist() == want.feats.tolist()


def test_an_argument_may_be_a_sparse_value():
    text = graph(op("sparse.cat", "x s", JOIN)).replace(f"%i: {TYPES['i']}", f"%s: {S}")
    program = artifact.compile_lattice_artifact(
        artifact.LatticeArtifact(text, weights(np.random.default_rng(0)))
    )
    x = SparseTensor(np.eye(2, 4, dtype=int), [[1.0, 2], [3, 4]])
    assert program(x, np.ones((2, 3)), x * 2).feats.tolist() == [[1, 2, 2, 4], [3, 4, 6, 8]]
    with pytest.raises(ValueError, match="takes a SparseTensor"):
        program(x, np.ones((2, 3)), x.feats)
