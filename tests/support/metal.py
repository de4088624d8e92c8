"""What the tests of the Metal back end share."""

import sys
from importlib.resources import files

import mlx.core as mx
import pytest

from mlx_lattice.kernels.backends.metal import checked, launch, tuning, variants

import emulator

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the emulator runs on Linux")
needs_clang = pytest.mark.skipif(not emulator.clang(), reason="this needs clang 19")

TILED = ("direct", "tall", "split", "fine", "staged")
SOURCES = {
    path.name.removesuffix(".metal")
    for path in files("mlx_lattice.metal").iterdir()
    if path.name.endswith(".metal")
}


@pytest.fixture(autouse=True)
def fresh_kernels(monkeypatch):
    for name, empty in (("_passed", set()), ("_failed", {}), ("_warned", set())):
        monkeypatch.setattr(checked, name, empty)
    for cached in (caches := (launch.compiled, tuning.winners, tuning.device)):
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


def edit(monkeypatch, name, old, new):
    original = launch.source
    assert old in original(name)
    monkeypatch.setattr(
        launch, "source", lambda n: original(n).replace(old, new) if n == name else original(n)
    )


def install(monkeypatch, toolchain):
    monkeypatch.setattr(mx.fast, "metal_kernel", installed := emulator.Emulator(toolchain))
    return installed


def variant(name):
    return variants._gemm_variants(
        (name,), mx.float32, variants.Layer(23, 23, 5, 1), False, False, 0
    )[0]


def every_variant(dtype):
    """Each kernel, and each variant with every branch of its source."""
    return variants.every_variant(dtype, [24])
