"""Each variant is checked before its first use, and one that fails gives way to the next."""

import warnings

import mlx.core as mx
import numpy as np
import pytest

import mlx_lattice
from mlx_lattice import LatticeWarning, models, ops, quantize_weight
from mlx_lattice.kernels import checked_together, dispatch, watching
from mlx_lattice.kernels.backends.metal import checked
from mlx_lattice.validation import self_check

from support import line, random_tensor
from support.metal import edit, fresh_kernels  # noqa: F401

pytestmark = pytest.mark.metal

X, WEIGHT = line({0: 1, 1: 2, 2: 3}), mx.array([1.0, 10, 100]).reshape(1, 3, 1, 1, 1)


@pytest.fixture
def programs(monkeypatch):
    """What MLX compiles a program for, at each launch."""
    seen, real = [], mx.fast.metal_kernel

    def watched(**definition):
        kernel = real(**definition)

        def call(**options):
            buffers = tuple((a.dtype, a.size < 8) for a in options["inputs"])
            seen.append((definition["name"], definition["source"], definition["header"], buffers))
            return kernel(**options)

        return call

    monkeypatch.setattr(mx.fast, "metal_kernel", watched)
    with mlx_lattice.use_backend("metal"):
        yield seen


def test_a_new_row_count_compiles_nothing_new(programs):
    for rows in (1, 3, 40, 77):
        ops.conv3d(line(dict.fromkeys(range(rows), (1, 2))), mx.ones((3, 3, 1, 1, 2)))
    assert len(set(programs)) == 1


def test_no_program_runs_before_a_check_has_run_it(monkeypatch, programs):
    compare, cleared = checked.compare, set()

    def comparing(variant):
        start = len(programs)
        compare(variant)
        cleared.update(programs[start:])
        del programs[start:]

    monkeypatch.setattr(checked, "compare", comparing)
    model = models.MinkUNet(3, 2, (4, 20))
    for dtype in (mx.float32, mx.float16):
        x = random_tensor(np.random.default_rng(0), 1500, 3, dtype, extent=6)
        mx.grad(lambda feats, x=x: model.train()(x.replace(feats=feats)).feats.sum())(x.feats)
        model.eval()(x)
        ops.subm_conv3d(x, quantize_weight(mx.ones((4, 3, 3, 3, 3))))
        mx.grad(lambda w, x=x: ops.subm_conv3d(x, w, groups=3).feats.sum())(
            mx.ones((3, 3, 3, 3, 1))
        )
    assert len(set(programs)) > 20
    assert [program[0] for program in set(programs) - cleared] == []


def plain():
    return ops.subm_conv3d(X, WEIGHT).feats


def under_grad():
    return mx.grad(lambda scale: (ops.subm_conv3d(X, WEIGHT).feats * scale).sum())(mx.ones((3, 1)))


def under_compile():
    return mx.compile(lambda feats: ops.subm_conv3d(X.replace(feats=feats), WEIGHT).feats)(X.feats)


@pytest.mark.parametrize("call", [plain, under_grad, under_compile])
@pytest.mark.parametrize(("new", "cause"), [("oops", "oops"), ("0", "differs from the CPU")])
def test_the_portable_path_is_the_last_resort_with_one_warning(monkeypatch, call, new, cause):
    monkeypatch.setattr(dispatch, "_default", lambda: "metal")
    edit(monkeypatch, "epilogue.h", "  store_run<N>(out", f"  sums[0] = {new};\n  store_run<N>(out")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert call()[:, 0].tolist() == call()[:, 0].tolist() == [210, 321, 32]
        assert (X + X).feats.tolist() == (2 * X.feats).tolist()
    (warning,) = caught
    assert "'gather_gemm/fine" in str(warning.message)
    assert "portable path" in str(warning.message)
    assert cause in str(warning.message)
    assert len(mlx_lattice.backend_info()["fallbacks"]) == 6
    monkeypatch.setenv("MLX_LATTICE_BACKEND", "metal")
    with pytest.raises(RuntimeError, match="gather_gemm"):
        call()


@pytest.mark.parametrize(
    ("file", "old", "new", "heir"),
    [
        ("matrix.h", "sums[i] += others", "sums[i] -= others", "direct"),
        ("gemm_direct.metal", "sums[i] = 0.0f", "sums[i] = 1.0f", "staged"),
        ("matrix.h", "lane / 16 * 4 + lane / 2 % 4", "lane / 4", "gather_mm"),
    ],
)
def test_a_bad_variant_gives_way_to_the_next(monkeypatch, file, old, new, heir):
    edit(monkeypatch, file, old, new)
    calls = []
    with (
        mlx_lattice.use_backend("metal"),
        watching(calls.append),
        pytest.warns(LatticeWarning, match=f"{heir!r} takes over") as caught,
    ):
        assert plain()[:, 0].tolist() == plain()[:, 0].tolist() == [210, 321, 32]
    assert (len(caught), [call.variant.name for call in calls]) == (1, [heir] * 2)


@pytest.mark.parametrize("transform", [mx.grad, mx.compile])
def test_a_good_kernel_passes_its_first_check_inside_a_transform(transform):
    with mlx_lattice.use_backend("metal"):
        assert transform(lambda scale: plain().sum() * scale)(mx.array(1.0)).item() == 563
    assert [variant.kernel for variant in checked._passed] == ["gather_gemm"]


@pytest.mark.filterwarnings("ignore:the Metal kernel")
def test_a_fallback_fails_the_self_check(monkeypatch):
    monkeypatch.setattr(dispatch, "_default", lambda: "metal")
    monkeypatch.setattr(checked, "compare", lambda *variants: 1 / 0)
    report = self_check(("float32",))
    assert all(check["ok"] for check in report["checks"])
    assert not report["ok"]


def test_an_error_of_earlier_work_is_the_callers(monkeypatch):
    def failing():
        raise RuntimeError("a command buffer failed")

    monkeypatch.setattr(mx, "synchronize", failing)
    with mlx_lattice.use_backend("metal"), pytest.raises(RuntimeError, match="command buffer"):
        plain()
    assert not mlx_lattice.backend_info()["fallbacks"]


def test_a_models_variants_are_checked_in_one_wait(monkeypatch):
    compare, checks = checked.compare, []
    monkeypatch.setattr(checked, "compare", lambda *own: (checks.append(own), compare(*own)))
    with mlx_lattice.use_backend("metal"):
        for _ in range(2):
            assert checked_together(lambda: (plain(), X + X))[0][:, 0].tolist() == [210, 321, 32]
    assert list(map(len, checks)) == [2]


@pytest.mark.parametrize(("new", "undone"), [("sums[i] = 1.0f", 1), ("oops", None)])
def test_work_that_used_a_bad_variant_is_built_again(monkeypatch, new, undone):
    edit(monkeypatch, "gemm_direct.metal", "sums[i] = 0.0f", new)
    wrong = []
    with mlx_lattice.use_backend("metal"), pytest.warns(LatticeWarning, match="'staged' takes"):
        assert checked_together(plain, wrong.append)[:, 0].tolist() == [210, 321, 32]
    assert undone in (len(wrong), None)  # the emulator compiles at once, and Metal later
