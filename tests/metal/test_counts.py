"""The counted figures of `make bench-metal` may not get worse. Tighten a bound that improves."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest

from benchmarks import metal, programs
from benchmarks.buffers import BufferCache
from benchmarks.cases import Scan
from benchmarks.dispatches import count_dispatches
from mlx_lattice.kernels import Table, gather_gemm
from mlx_lattice.kernels.backends.metal import variants

from emulator.registers import footprint
from emulator.sources import generated_sources
from support import SHARED, needs_shared
from support.metal import TILED, needs_clang, on_linux

pytestmark = [pytest.mark.metal, on_linux, needs_clang]


@needs_shared
@pytest.mark.parametrize(
    ("scan", "share"),
    [
        ("ign_town.laz@0.5", 0.737),
        pytest.param("indoor_office_rgbd.pcd@0.02", 0.779, marks=pytest.mark.stress),
    ],
)
def test_a_training_step(scan, share):
    figures = metal.counted(Scan.read(str(SHARED / "data/scans" / scan)))
    assert figures["dispatches_per_step"] <= 413
    assert figures["useful_share"] >= share
    assert figures["registers_over_steel"] <= 1.1
    assert figures["largest_program_kb"] <= 6
    assert figures["device_bytes_per_multiply_add"] <= 0.32
    assert figures["bytes_over_steel"] <= 0.7
    assert figures["new_buffer_mb"] <= 5


def test_a_wide_layer_is_as_lean_as_steel_and_has_no_long_launch():
    rows = 4000  # 57 GFLOP each way
    table = Table(np.stack([np.roll(np.arange(rows), tap) for tap in range(27)]), rows)
    arrays = [mx.zeros((rows, 512)), mx.zeros((512, 27, 512))]
    figures = programs.measure(
        lambda: mx.vjp(partial(gather_gemm, table=table), arrays, arrays[:1])
    )
    assert figures["largest_launch_gflop"] <= 50
    assert figures["registers_over_steel"] <= 1.1
    assert figures["bytes_over_steel"] <= 1
    assert len(figures["programs"]) == 4  # with steel


@pytest.mark.parametrize("width", [32, 31])
def test_no_program_spills_or_outgrows_an_instruction_cache(width):
    layer = variants.Layer(width, width, 27, 1)
    names = TILED if width % 8 == 0 else TILED[:-1]
    chosen = [
        *variants._gemm_variants(names, mx.float32, layer, False, True, 0),
        *variants._attention_variants("attention", mx.float32, 16, False, True),
    ]
    for text in generated_sources(chosen).values():
        registers, spilled, code = footprint(text)
        assert (registers <= 128, spilled, code <= 12_000) == (True, 0, True)


def test_the_model_of_the_cache_reuses_only_a_near_size():
    cache = BufferCache()
    assert cache.serve([2**20, 2**20], 2**21) == 2**21
    assert cache.serve([2**20 - 2**14, 2**20 - 2**15], 2**22) == 2**20 - 2**15
    assert (cache.serve([], 0), cache.serve([2**20], 0)) == (0, 2**20)


def test_dispatches_are_counted_from_the_graph():
    a = mx.array([[1.0, 2], [3, 4]])
    joined = mx.concatenate([(a + a).T.reshape(-1), mx.stop_gradient(a).reshape(-1), a.sum(0)])
    assert count_dispatches([joined]) == {"Add": 1, "copy": 1, "Sum": 2, "Concatenate": 3}
