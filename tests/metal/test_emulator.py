"""The emulator and the lint find what they claim to find, and a failing kernel falls back."""

import sys
import warnings
from importlib.resources import files

import mlx.core as mx
import pytest

import mlx_lattice
from mlx_lattice import ops
from mlx_lattice.kernels import dispatch
from mlx_lattice.kernels.backends import Backend, checked, launch, metal, probes
from mlx_lattice.validation import self_check

import emulator
from support import line

pytestmark = pytest.mark.metal
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the emulator runs on Linux")
needs_clang = pytest.mark.skipif(not emulator.clang(), reason="this needs clang 19")

KERNELS = [name for name in vars(Backend) if not name.startswith("_")]
SOURCES = {
    path.name.removesuffix(".metal")
    for path in files("mlx_lattice.metal").iterdir()
    if path.name.endswith(".metal")
}
X, WEIGHT = line({0: 1, 1: 2, 2: 3}), mx.array([1.0, 10, 100]).reshape(1, 3, 1, 1, 1)


@pytest.fixture(autouse=True)
def _fresh_kernels(monkeypatch):
    for name, empty in (("_passed", set()), ("_failed", {}), ("_warned", set())):
        monkeypatch.setattr(checked, name, empty)
    launch.compiled.cache_clear()
    yield
    launch.compiled.cache_clear()


def edit(monkeypatch, name, old, new):
    original = launch.source
    assert old in original(name)
    monkeypatch.setattr(
        launch, "source", lambda n: original(n).replace(old, new) if n == name else original(n)
    )


def install(monkeypatch, toolchain):
    monkeypatch.setattr(mx.fast, "metal_kernel", installed := emulator.Emulator(toolchain))
    return installed


def run_gemm():
    metal.gather_gemm(*next(probes.probes("gather_gemm", mx.float32)))


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"


@on_linux
@pytest.mark.parametrize("compiler", ["g++", pytest.param(emulator.clang(), marks=needs_clang)])
@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        (
            f"{BARRIER}  // the blocks are filled",
            "",
            "uninitialised read|race with an earlier write",
        ),
        (f"{BARRIER}  // the blocks are free", "", "race with an earlier read"),
        (f"{BARRIER}  // the sums are stored", "", "race with an earlier"),
        ("mem_threadgroup);  // the sums", "mem_none);  //", "race with an earlier write"),
        ("tile * TILE + line < rows ?", "true ?", "out-of-bounds read .* of order"),
        ("inside && filter >= 0 ?", "inside ?", "out-of-bounds read .* of weight"),
        ("if (row >= 0 && first", "if (first", "out-of-bounds write .* of out"),
        ("if (row >= 0 && first", "if (row > 0 && first", "unwritten output"),
        ("store_block(sums", "if (quarter == 3) return;\nstore_block(sums", "divergent barrier"),
        ("store_block(sums", "if (first) store_block(sums", "divergent simdgroup_matrix"),
    ],
)
def test_seeded_faults_are_found(monkeypatch, compiler, old, new, finding):
    install(monkeypatch, emulator.Toolchain(compiler, "-O0"))
    edit(monkeypatch, "gather_gemm.metal", old, new)
    with pytest.raises(emulator.EmulatorError, match=finding):
        run_gemm()


@on_linux
def test_every_source_runs_clean_unoptimised_under_gcc(monkeypatch):
    installed = install(monkeypatch, emulator.Toolchain("g++", "-O0"))
    for kernel in KERNELS:
        checked._compare(kernel, mx.float32)
    assert all(
        any(f"lattice_{name}_float" in variant for variant in installed.launched)
        for name in SOURCES
    )


@on_linux
@needs_clang
def test_every_variant_passes_the_lint(monkeypatch, dtype):
    installed = install(monkeypatch, emulator.Toolchain(emulator.clang()))
    for kernel in KERNELS:
        checked._compare(kernel, mx.float32 if kernel == "random_product" else dtype)
    assert len(installed.launched) >= len(SOURCES)
    for program in installed.launched.values():
        emulator.lint(program)


@on_linux
@needs_clang
@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("const threadgroup float* left", "const device float* left", "address space"),
        ("const threadgroup float* left", "const float* left", "address space"),
        ("constant constexpr int TILE", "constexpr int TILE", "address space"),
        ("return long(row) * columns", "return double(row) * columns", "double"),
        ("return long(row) * columns", "return (long long)row * columns", "not Metal 3.1"),
    ],
)
def test_the_lint_finds_what_metal_would_refuse(monkeypatch, old, new, finding):
    installed = install(monkeypatch, emulator.Toolchain(emulator.clang()))
    edit(monkeypatch, "common.h", old, new)
    run_gemm()
    with pytest.raises(emulator.EmulatorError, match=finding):
        emulator.lint(*installed.launched.values())


def test_a_new_row_count_compiles_nothing_new(monkeypatch):
    templates = set()
    real = mx.fast.metal_kernel

    def watched(**definition):
        kernel = real(**definition)

        def call(**options):
            templates.add(
                (
                    definition["source"],
                    str(options["template"]),
                    min(a.size for a in options["inputs"]) < 8,
                )
            )
            return kernel(**options)

        return call

    monkeypatch.setattr(mx.fast, "metal_kernel", watched)
    with mlx_lattice.use_backend("metal"):
        for rows in (1, 3, 40, 77):
            ops.conv3d(line(dict.fromkeys(range(rows), (1, 2))), mx.ones((3, 3, 1, 1, 2)))
    assert len(templates) == 2  # the GEMM, and the depthwise kernel of its self-check


def plain():
    return ops.subm_conv3d(X, WEIGHT).feats


def under_grad():
    return mx.grad(lambda scale: (ops.subm_conv3d(X, WEIGHT).feats * scale).sum())(mx.ones((3, 1)))


def under_compile():
    return mx.compile(lambda feats: ops.subm_conv3d(X.replace(feats=feats), WEIGHT).feats)(X.feats)


@pytest.mark.parametrize("call", [plain, under_grad, under_compile])
@pytest.mark.parametrize(("new", "cause"), [("T(oops)", "oops"), ("T(0)", "differs from the CPU")])
def test_a_bad_kernel_falls_back_with_one_warning(monkeypatch, call, new, cause):
    monkeypatch.setattr(dispatch, "_default", lambda: "metal")
    edit(monkeypatch, "depthwise.metal", "T(total + bias[c])", new)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert call()[:, 0].tolist() == call()[:, 0].tolist() == [210, 321, 32]
        assert ops.relu(X).feats.tolist() == X.feats.tolist()
    (warning,) = caught
    assert "'gather_gemm'" in str(warning.message)
    assert cause in str(warning.message)
    assert list(mlx_lattice.backend_info()["fallbacks"]) == ["gather_gemm"]
    monkeypatch.setenv("MLX_LATTICE_BACKEND", "metal")
    with pytest.raises(RuntimeError, match="gather_gemm"):
        call()


@pytest.mark.parametrize("transform", [mx.grad, mx.compile])
def test_a_good_kernel_passes_its_first_check_inside_a_transform(transform):
    with mlx_lattice.use_backend("metal"):
        assert transform(lambda scale: plain().sum() * scale)(mx.array(1.0)).item() == 563
    assert checked._passed == {("gather_gemm", mx.float32)}


@pytest.mark.filterwarnings("ignore:the Metal kernel")
def test_a_fallback_fails_the_self_check(monkeypatch):
    monkeypatch.setattr(dispatch, "_default", lambda: "metal")
    checked._failed.update(dict.fromkeys(KERNELS, "in this test"))
    report = self_check(("float32",))
    assert all(check["ok"] for check in report["checks"])
    assert not report["ok"]
