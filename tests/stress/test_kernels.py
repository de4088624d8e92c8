"""Attention, row-wise, point and event kernels: under threads, over many calls, and past 2^31."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

import mlx_lattice
from mlx_lattice import ops

from support import assert_close, assert_memory_is_flat, f64, randn
from support.transformer import attention
from support.workloads import WORKLOADS, result_bytes

long = pytest.mark.stress
pytestmark = pytest.mark.native
every_workload = pytest.mark.parametrize("name", WORKLOADS)


@every_workload
@pytest.mark.parametrize("seeds", [1, pytest.param(20, marks=long)])
def test_bits_repeat_at_any_thread_count(name, seeds):
    usual = mlx_lattice.backend_info()["threads"]
    for seed in range(seeds):
        results = set()
        for threads in (1, 3, 5, usual):
            mlx_lattice.set_num_threads(threads)
            results.add(result_bytes(name, seed, 5000 + 1237 * seed))
        assert len(results) == 1


@pytest.mark.parametrize("rounds", [1, pytest.param(50, marks=long)])
def test_python_threads_do_not_disturb_each_other(rounds):
    calls = [(name, seed, 2000) for seed in range(rounds) for name in WORKLOADS]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(result_bytes, *zip(*calls)))
    assert [call for call, got in zip(calls, together) if got != result_bytes(*call)] == []


@long
@every_workload
def test_memory_is_flat(name):
    assert_memory_is_flat(f"""
import gc, mlx.core as mx
from support import peak_resident
from support.workloads import result_bytes
for step in range(2000):
    result_bytes({name!r}, step, 2000 - step * 37 % 1000)
    if step in (499, 1999):
        gc.collect()
        print(peak_resident(), mx.get_active_memory())
""")


# At 128 channels, the long form has more than 2^31 elements.
huge = pytest.mark.parametrize("repeats", [50, pytest.param(2_400_000, marks=long)])


def attend_to_the_last_keys(x):
    fixed, last = mx.stop_gradient(x)[:, None], np.arange(len(x) - 7, len(x))
    options = {"key_rows": last, "key_offsets": [0, 7], "scale": 0.02}
    return ops.segment_attention(fixed[-7:], x[:, None], fixed, [0, 7], **options)


@huge
@pytest.mark.parametrize(
    "function",
    [
        ops.gelu,
        ops.layer_norm,
        ops.softmax,
        lambda x: ops.cross_entropy(x, np.arange(len(x)) % 7, reduction="none"),
        attend_to_the_last_keys,
    ],
    ids=["gelu", "layer_norm", "softmax", "cross_entropy", "attention"],
)
def test_the_last_rows_of_a_huge_array_are_right(function, repeats):
    """The last rows of a repeated tile get the result and the gradient of the tile alone."""
    tile = randn(np.random.default_rng(0), 7, 128, dtype=mx.float16)

    def tail_and_gradient(x):
        tail = function(x)[-7:].astype(mx.float32)
        return (tail * mx.cos(mx.arange(tail.size)).reshape(tail.shape)).sum(), tail

    def ends(x):
        mx.eval(x)
        (_, tail), grad = mx.value_and_grad(tail_and_gradient)(x)
        return f64(tail), f64(grad[-7:])

    for got, want in zip(ends(mx.tile(tile, (repeats, 1))), ends(tile)):
        assert np.abs(want).max() > 0.01
        assert_close(got, want, mx.float16)
    mx.clear_cache()


@huge
def test_the_last_segment_of_a_huge_attention_is_right(repeats):
    """Forward only: the gradient would hold six such arrays, or 26 GB."""
    tile = randn(np.random.default_rng(0), 7, 2, 64, dtype=mx.float16) / 2
    x = mx.tile(tile, (repeats, 1, 1))
    got = ops.segment_attention(x, x, x, np.arange(repeats + 1) * 7)[-7:]
    assert_close(got, attention(*[f64(tile)] * 3, [(np.arange(7),) * 2]), mx.float16)
