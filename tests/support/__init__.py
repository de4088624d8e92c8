"""What the tests share: generated tensors, comparisons and the reference material."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_lattice import SparseTensor, backend_info

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="no ../shared reference material")

TOLERANCE = {mx.float32: 2e-5, mx.float16: 4e-3, mx.bfloat16: 3e-2}


def f64(array):
    return np.array(array.astype(mx.float32) if isinstance(array, mx.array) else array, np.float64)


def assert_close(got, want, dtype=mx.float32):
    """Equal within the type's rounding, relative to the largest finite value."""
    got, want = f64(got), f64(want)
    assert got.shape == want.shape
    scale = max(1.0, np.abs(want[np.isfinite(want)]).max(initial=0))
    np.testing.assert_allclose(got, want, rtol=0, atol=TOLERANCE[dtype] * scale)


def randn(rng, *shape, dtype=mx.float32):
    return mx.array(rng.standard_normal(shape).astype(np.float32)).astype(dtype)


def random_coords(rng, rows, extent=3, batches=(0, 2)):
    """Up to ``rows`` distinct coordinates around 0, with interleaved batches and an empty one."""
    drawn = np.column_stack([rng.choice(batches, rows), rng.integers(-extent, extent, (rows, 3))])
    return rng.permutation(np.unique(drawn, axis=0)).astype(np.int32)


def random_tensor(rng, rows, channels, dtype=mx.float32, stride=1, padding=0, **where):
    """Padding repeats real coordinates and holds NaN, so any leak shows."""
    coords = random_coords(rng, rows, **where)
    count = len(coords)
    decoys = np.resize(coords, (padding, 4)) if count else np.zeros((padding, 4), np.int32)
    feats = mx.concatenate([randn(rng, count, channels), mx.full((padding, channels), mx.nan)])
    return SparseTensor(
        np.concatenate([coords, decoys]), feats.astype(dtype), stride, active_rows=count
    )


def line(values, stride=1, axis=0):
    """``{position: feature or features}`` along one axis."""
    coords = np.zeros((len(values), 4), np.int32)
    coords[:, 1 + axis] = list(values)
    return SparseTensor(
        coords, np.array(list(values.values()), np.float32).reshape(len(values), -1), stride
    )


def count(x):
    return x.active_rows.item()


def sites(x):
    return [tuple(row) for row in x.coords.tolist()[: count(x)]]


def values(x):
    return f64(x.feats)[: count(x)]


def as_dict(x):
    return dict(zip(sites(x), values(x)))


def on_line(x):
    return {site[1]: row[0] for site, row in as_dict(x).items()}


def for_examples(body, examples=25, **strategies):
    """Call ``body(rng, **drawn)`` on Hypothesis examples; fewer where Metal is emulated."""
    slow = backend_info()["backend"] == "metal" and not mx.metal.is_available()

    @settings(max_examples=max(3, examples // 5) if slow else examples)
    @given(seed=st.integers(0, 2**32 - 1), drawn=st.fixed_dictionaries(strategies))
    def run(seed, drawn):
        body(np.random.default_rng(seed), **drawn)

    run()


ROWS = st.sampled_from([40, 0, 1, 7, 70])
PADDING = st.sampled_from([3, 0])


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


def assert_gradient(function, reference, arrays, rng, dtype=mx.float32):
    """Compare a value, and its vjp with central differences of a float64 reference."""
    exact = [f64(array) for array in arrays]
    want = reference(*exact)
    # Computed, because on a CPU MLX 0.32.1 never finishes the sum of an empty array from NumPy.
    cotangent = randn(rng, *want.shape, dtype=dtype) * 1
    (got,), grads = mx.vjp(function, list(arrays), [cotangent])
    assert got.dtype == dtype
    assert_close(got, want, dtype)
    for i, grad in enumerate(grads):
        assert (grad.shape, grad.dtype) == (arrays[i].shape, arrays[i].dtype)
        direction = rng.standard_normal(exact[i].shape)
        up, down = (
            reference(*exact[:i], exact[i] + step * direction, *exact[i + 1 :])
            for step in (1e-6, -1e-6)
        )
        slope, terms = ((up - down) / 2e-6 * f64(cotangent)).sum(), f64(grad) * direction
        assert abs(terms.sum() - slope) <= 4 * TOLERANCE[dtype] * (1 + np.linalg.norm(terms))


def python(code, *, env=None, timeout=300):
    """Run a script in a fresh interpreter."""
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=timeout,
        env={**os.environ, **(env or {})}, cwd=Path(__file__).parents[1],
    )  # fmt: skip


def succeeded(code, **options):
    done = python(code, **options)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def assert_memory_is_flat(code):
    """The script prints its peak and MLX's active memory twice: once warm, and at its end."""
    early, late = np.array(succeeded(code).split(), float).reshape(2, 2)
    assert late[0] - early[0] < 15e6
    assert late[1] - early[1] < 1e6


def peak_resident():
    """The most memory that this process has held, in bytes."""
    if sys.platform == "linux":  # where getrusage would also count the parent's, before exec
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def in_metres(cloud):
    """A cloud's positions. A unit that is not told is like the other, or the metre."""
    flat, upright = (unit.metres if unit else None for unit in cloud.units)
    flat = flat or upright or 1
    return cloud.xyz * [flat, flat, upright or flat]
