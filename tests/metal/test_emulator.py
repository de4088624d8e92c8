"""The emulator, its counters and the lint find what they claim to find."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.kernels.backends.metal import checked

import emulator
from emulator.steel import steel_linear
from support import assert_close, f64, randn
from support.metal import (
    SOURCES,
    edit,
    every_variant,
    fresh_kernels,  # noqa: F401
    install,
    needs_clang,
    on_linux,
    variant,
)

pytestmark = [pytest.mark.metal, on_linux]

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
STAGED = "gemm_staged.metal"


@pytest.mark.parametrize("compiler", ["g++", pytest.param(emulator.clang(), marks=needs_clang)])
@pytest.mark.parametrize(
    ("file", "old", "new", "finding"),
    [
        (STAGED, f"{BARRIER}  // the tiles are filled", "", "uninitialized read|race with an earl"),
        (STAGED, f"{BARRIER}  // the tiles are free", "", "race with an earlier read"),
        (STAGED, "mem_threadgroup);  // the tiles are filled", "mem_none);", "race with an earl"),
        (STAGED, "staged_row >= 0 ?", "true ?", "out-of-bounds read .* of table"),
        (
            STAGED,
            "float sums[SUMS];",
            "if (parity) return;\nfloat sums[SUMS];",
            "divergent barrier",
        ),
        (STAGED, "      multiply_block<2", "if (offset) multiply_block<2", "divergent simdgroup_m"),
        ("filters.h", "= line < filters.lines;", "= true;", "out-of-bounds read .* of weight"),
        ("filters.h", "if (rows[r] < 0) continue;", "", "out-of-bounds write .* of out"),
        ("filters.h", "if (rows[r] < 0)", "if (rows[r] <= 0)", "unwritten output"),
    ],
)
def test_seeded_faults_are_found(monkeypatch, compiler, file, old, new, finding):
    install(monkeypatch, emulator.Toolchain(compiler, "-O0"))
    edit(monkeypatch, file, old, new)
    with pytest.raises(emulator.EmulatorError, match=finding):
        checked.compare(variant("staged"))


def test_every_source_runs_clean_unoptimized_under_gcc(monkeypatch):
    installed = install(monkeypatch, emulator.Toolchain("g++", "-O0"))
    for each in every_variant(mx.float32):
        checked.compare(each)
    assert all(any(f"lattice_{name}_" in ran for ran in installed.launched) for name in SOURCES)


@needs_clang
def test_every_variant_passes_the_lint(monkeypatch, dtype):
    installed = install(monkeypatch, emulator.Toolchain(emulator.clang()))
    for each in every_variant(dtype):
        checked.compare(each)
    assert len(installed.launched) >= len(SOURCES)
    for program in installed.launched.values():
        emulator.lint(program)


@needs_clang
@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("const device E* from", "const threadgroup E* from", "address space|cannot initialize"),
        ("const device E* from", "const E* from", "address space"),
        ("inline bool present", "constexpr int SIDE = 8;\ninline bool present", "address space"),
        ("return long(row) * columns", "return double(row) * columns", "double"),
        ("return long(row) * columns", "return (long long)row * columns", "not Metal 3.1"),
    ],
)
def test_the_lint_finds_what_metal_would_refuse(monkeypatch, old, new, finding):
    installed = install(monkeypatch, emulator.Toolchain(emulator.clang()))
    edit(monkeypatch, "common.h", old, new)
    checked.compare(variant("direct"))
    with pytest.raises(emulator.EmulatorError, match=finding):
        emulator.lint(*installed.launched.values())


def test_the_counters_give_what_can_be_worked_out_by_hand():
    source = """
    threadgroup float tile[64];
    const int i = thread_position_in_grid.x, own = thread_index_in_threadgroup;
    tile[own] = x[i * step[0]];
    threadgroup_barrier(mem_flags::mem_threadgroup);
    out[i] = tile[63 - own];
    """
    for step, lines in ((1, 4), (2, 8), (32, 128)):
        counting = emulator.Emulator(emulator.default_toolchain(), count=True)
        counting("copy", ["x", "step"], ["out"], source)(
            inputs=[mx.zeros(128 * step), mx.array([step])],
            output_shapes=[(128,)],
            output_dtypes=[mx.float32],
            grid=(128, 1, 1),
            threadgroup=(64, 1, 1),
        )
        counts = dict(counting.counts[0][1])
        assert {counts.pop(key) for key in list(counts) if "bytes" in key} == {512}
        assert counts == {
            "simdgroup_loads": 4,
            "cache_lines": lines,
            "barriers": 2,
            "matrix_ops": 0,
            "threadgroups": 2,
        }


@needs_clang
def test_mlx_s_own_gemm_confirms_the_lane_layout_and_the_counters():
    rng = np.random.default_rng(0)
    x, weight = randn(rng, 128, 48), randn(rng, 64, 48)
    y, counts = steel_linear(x, weight)
    assert_close(y, f64(x) @ f64(weight).T)
    assert counts["matrix_ops"] * 512 == (work := 128 * 48 * 64)
    assert (counts["device_bytes_read"], counts["threadgroup_bytes_read"]) == (work / 8, work / 4)
