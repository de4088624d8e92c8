"""Checks every sparse op on the active back end, on this machine."""

import platform
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import numpy as np

from ..kernels import backend_info, every_variant, machine, passes, to_numpy
from .cases import Case, cases

# Of the largest value in the result. The dense side is always float32, on the CPU.
TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
_TIED_IN_BFLOAT16 = ("max_pool3d", "global_max_pool")


def _error(got: mx.array, want: mx.array) -> float:
    a, b = to_numpy(got.astype(mx.float32)), to_numpy(want)
    error = (
        float(np.abs(a - b).max() / max(np.abs(b).max(), 1e-6)) if a.shape == b.shape else np.inf
    )
    return error if np.isfinite(error) else 1e9  # JSON has no NaN


def _compare(case: Case, dtype: mx.Dtype) -> tuple[float, float]:
    arrays = [array.astype(dtype) for array in case.arrays]
    with mx.stream(mx.Device(mx.cpu)):
        exact = [array.astype(mx.float32) for array in arrays]
        want = case.dense(*exact)
        cotangent = mx.array(np.random.default_rng(0).integers(-8, 9, want.shape) / 8).astype(
            mx.float32
        )
        _, wanted = mx.vjp(case.dense, exact, [cotangent])
        mx.eval(want, wanted)
    (got,), grads = mx.vjp(lambda *a: case.sparse(*a).astype(mx.float32), arrays, [cotangent])
    if dtype == mx.bfloat16 and case.name in _TIED_IN_BFLOAT16:
        # Rounding makes equal values, among which the two sides may share out a gradient
        # differently.
        grads, wanted = [grads[0].sum(0)], [mx.array(cotangent.sum(0))]
    return _error(got, want), max(map(_error, grads, wanted))


def _variants(dtypes: tuple[str, ...]) -> list[dict[str, Any]]:
    """Each Metal variant's first-use check, at its widest block. Others differ in constants."""
    return [
        {"variant": str(variant), "dtype": name, "ok": passes(variant)}
        for name in dtypes
        for variant in every_variant(getattr(mx, name), widths=[64])
    ]


def self_check(dtypes: tuple[str, ...] = tuple(TOLERANCES)) -> dict[str, Any]:
    """The machine, each op's error in value and gradient, and on Metal every kernel variant.

    ``ok`` also needs no Metal fallback. On an M5, set ``MLX_ENABLE_TF32=0`` before the first
    product, or MLX's own float32 products miss the tolerance.
    """
    checks = []
    for case in cases():
        for name in dtypes:
            check: dict[str, Any] = {"op": case.name, "dtype": name}
            try:
                value, gradient = _compare(case, getattr(mx, name))
                check |= {
                    "value_error": value,
                    "gradient_error": gradient,
                    "ok": max(value, gradient) <= TOLERANCES[name],
                }
            except Exception as error:  # a report is the point, so go on
                check |= {"ok": False, "failure": f"{type(error).__name__}: {error}"}
            checks.append(check)
    variants = _variants(dtypes) if backend_info()["backend"] == "metal" else []
    info = backend_info()
    return {
        "ok": all(check["ok"] for check in checks) and not info["fallbacks"],
        "versions": {
            "python": platform.python_version(),
            **{name: version(name) for name in ("mlx-lattice", "mlx", "numpy", "lattice-contract")},
        },
        "platform": platform.platform(),
        "os": machine.operating_system(),
        "chip": machine.chip(),
        "device_info": mx.device_info(),
        **{key: value for key, value in info.items() if key not in ("version", "capabilities")},
        "tolerances": TOLERANCES,
        "checks": checks,
        "variants": variants,
    }
