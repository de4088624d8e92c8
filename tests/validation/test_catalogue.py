import csv
import json

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from scipy import signal, special

import mlx_lattice
from mlx_lattice import nn
from mlx_lattice.cli import main
from mlx_lattice.kernels.backends import native, portable
from mlx_lattice.validation import KernelType, ScaleSimTopologyType, self_check

from support import assert_close, line

RNG = np.random.default_rng(0)
A, B, M, X, K = (
    RNG.normal(size=shape) for shape in ((5,), (5,), (5, 4), (2, 3, 5, 5), (4, 3, 2, 3))
)
P, Q, G = np.array([12, 7, 100]), np.array([1, 2, 3]), A[:3]


def unit(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def windows(x, size, step):
    return np.lib.stride_tricks.sliding_window_view(x, size, (2, 3))[:, :, ::step, ::step]


def same(x, fill):
    return np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=fill)


RMS = X / np.sqrt((X * X).mean(-1, keepdims=True) + 1e-5)
CASES = [
    ("matrix_multiply", (M.T, M), {}, M.T @ M),
    ("matrix_multiply", (P[None], Q), {}, P[None] @ Q),
    ("dot_product", (A, B), {}, A @ B),
    ("convolve", (A, G), {}, np.convolve(A, G)),
    ("convolve2d", (M, K[0, 0]), {}, signal.convolve2d(M, K[0, 0])),
    ("convolve_scalesim", (X, K), {}, [[signal.correlate(x, k, "valid")[0] for k in K] for x in X]),
    *(
        (f"vector_{n}", (A, B), {}, v)
        for n, v in (("add", A + B), ("sub", A - B), ("mul", A * B), ("div", A / B))
    ),
    *(
        (f"vector_{n}", (P, Q), {}, v)
        for n, v in (("and", P & Q), ("or", P | Q), ("shl", P << Q), ("shr", P >> Q))
    ),
    ("relu", (X,), {}, X.clip(0)),
    ("sigmoid", (X,), {}, special.expit(X)),
    ("tanh", (X,), {}, np.tanh(X)),
    ("leaky_relu", (X,), {}, np.maximum(X, 0.1 * X)),
    ("elu", (X,), {}, X.clip(0) + np.expm1(X.clip(None, 0))),
    ("selu", (X,), {}, 1.050701 * (X.clip(0) + 1.673263 * np.expm1(X.clip(None, 0)))),
    ("parametric_relu", (X,), {}, np.maximum(X, X / 4)),
    ("binary_step", (P,), {"threshold": 12}, [0, 0, 1]),
    ("linear", (X,), {"slope": 2, "bias": 1}, 2 * X + 1),
    (
        "batch_norm",
        (X, G, G, G, G * G),
        {"axis": -3},
        (
            (unit(X, (0, 2, 3)) + 1) * G[:, None, None],
            0.9 * G + 0.1 * X.mean((0, 2, 3)),
            0.9 * G * G + 0.1 * X.var((0, 2, 3)),
        ),
    ),
    (
        "batch_norm",
        (X, A, B, B, A * A),
        {"training": False},
        ((X - B) / np.sqrt(A * A + 1e-5) * A + B, B, A * A),
    ),
    ("batch_norm_simple_training", (M,), {}, unit(M, 0)),
    ("batch_norm_simple_inference", (M,), {}, M / np.sqrt(1 + 1e-5)),
    ("layer_norm", (X, G, G), {"axis": -3}, (unit(X, 1) + 1) * G[:, None, None]),
    ("layer_norm_simple", (X,), {"axis": (-2, -1)}, unit(X, (2, 3))),
    ("rms_norm", (X, A), {}, RMS * A),
    ("rms_norm_simple", (X,), {}, RMS),
    ("instance_norm", (X, G, G), {}, (unit(X, (2, 3)) + 1) * G[:, None, None]),
    ("max_pooling", (X,), {}, windows(X, (2, 2), 2).max((4, 5))),
    (
        "max_pooling",
        (X - 9,),
        {"padding": "SAME"},
        windows(same(X - 9, -np.inf), (2, 2), 2).max((4, 5)),
    ),
    ("avg_pooling", (X, (3, 2), 1), {}, windows(X, (3, 2), 1).mean((4, 5))),
    ("avg_pooling", (X,), {"padding": "SAME"}, windows(same(X, 0), (2, 2), 2).mean((4, 5))),
    ("broadcast_to_dim", (A, (2, 5)), {}, [A, A]),
]


@pytest.mark.parametrize(
    ("name", "arguments", "options", "want"), CASES, ids=[case[0] for case in CASES]
)
def test_kernels_match_numpy_and_scipy(name, arguments, options, want):
    got = KernelType[name.upper()].get_kernel()(
        *(mx.array(a) if isinstance(a, np.ndarray) else a for a in arguments), **options
    )
    for pair in zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]:
        assert_close(*pair)


def test_the_catalogue_is_covered_and_knows_its_topologies():
    assert {kind.value for kind in KernelType} == {case[0] for case in CASES}
    assert KernelType.DOT_PRODUCT.get_scale_sim_topology_type() is ScaleSimTopologyType.GEMM
    assert KernelType.CONVOLVE2D.get_scale_sim_topology_type() is ScaleSimTopologyType.CONV
    with pytest.raises(ValueError, match="relu"):
        KernelType.RELU.get_scale_sim_topology_type()


def test_the_self_check_passes(backend, dtype):
    report = self_check((str(dtype).removeprefix("mlx.core."),))
    assert [check for check in report["checks"] if not check["ok"]] == []
    assert (report["ok"], report["backend"]) == (True, backend)
    covered = {entry["variant"].partition("(")[0] for entry in report["variants"]}
    assert ({"gather_gemm/tall", "gather_outer/staged", "finish"} <= covered) == (
        backend == "metal"
    )


@pytest.mark.parametrize("kernel", ["gather_gemm", "gather_outer", "segment_sum"])
def test_the_self_check_exposes_a_kernel_with_too_few_bits(monkeypatch, kernel):
    right = getattr(portable, kernel)
    monkeypatch.setattr(
        portable, kernel, lambda x, *rest: right(x.astype(mx.float16).astype(x.dtype), *rest)
    )
    with mlx_lattice.use_backend("portable"):
        assert not self_check(("float32",))["ok"]


def test_the_self_check_exposes_a_sum_in_half_precision(monkeypatch):
    def add_rows(terms, rows, size):
        return mx.zeros((size, *terms.shape[1:]), mx.float16).at[rows].add(terms.astype(mx.float16))

    monkeypatch.setattr(portable, "_add_rows", add_rows)
    monkeypatch.setattr(portable.plans, "two_levels", lambda segments: None)
    with mlx_lattice.use_backend("portable"):
        checks = self_check(("float16",))["checks"]
    assert next(c for c in checks if c["op"] == "long pooling")["value_error"] > 0.05


@pytest.mark.native
def test_doctor_fails_when_a_kernel_is_wrong(monkeypatch, capsys):
    monkeypatch.setenv("MLX_LATTICE_BACKEND", "native")
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert all(f"\n{key}: " in printed for key in ("chip", "os", "instruction set"))
    right = native.gather_outer
    monkeypatch.setattr(native, "gather_outer", lambda *arguments: right(*arguments)[:, ::-1])
    assert main(["doctor", "--json"]) == 1
    failed = {
        check["op"]: check
        for check in json.loads(capsys.readouterr().out)["checks"]
        if not check["ok"]
    }
    assert "relu" not in failed
    assert failed["conv3d"]["value_error"] < 0.01 < failed["conv3d"]["gradient_error"]


def test_summary_counts_pairs_and_writes_a_topology(tmp_path):
    model = mlx.nn.Sequential(
        nn.SubmConv3d(1, 4),
        nn.BatchNorm(4),
        nn.Conv3d(4, 2, kernel_size=2, stride=2),
        nn.Linear(2, 3),
    )
    found = mlx_lattice.summary(
        model, line({0: 1, 1: 2, 2: 3}), scale_sim=tmp_path / "topology.csv"
    )
    assert [(s.rows, s.pairs, s.parameters, s.flops) for s in found.layers] == [
        (3, 7, 112, 56),
        (3, 0, 8, 0),
        (2, 3, 66, 48),
        (2, 2, 9, 24),
    ]
    assert "layers.2 (Conv3d)" in str(found)
    rows = list(csv.reader((tmp_path / "topology.csv").read_text().splitlines()))
    assert rows[:2] == [["Layer", "M", "N", "K", ""], ["layers_0_SubmConv3d", "7", "4", "1", ""]]
    assert model.training
