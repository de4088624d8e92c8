"""Runs Metal source on a Linux CPU, as a drop-in for ``mx.fast.metal_kernel``.

MLX generates the source and the launch shape, ``translate`` makes C++ of it, ``toolchain`` builds
it with ``runtime/``, and a subprocess runs it while checking every memory access and barrier.
It evaluates at once, so it works under ``mx.grad`` but not on arrays that ``mx.compile`` traces.
"""

import math
import os
import subprocess
from collections import Counter

import mlx.core as mx
import numpy as np

from .toolchain import EmulatorError, Toolchain, clang, default_toolchain, lint
from .translate import translate

__all__ = ["Emulator", "EmulatorError", "Toolchain", "clang", "default_toolchain", "lint"]

REAL_KERNEL = mx.fast.metal_kernel


def _generated(kernel, inputs, options):
    """The name, source, grid and threadgroup that MLX would hand to Metal."""
    records = []
    stand_ins = [mx.zeros(a.shape, a.dtype) for a in inputs]
    mx.export_function(records.append, lambda *a: kernel(inputs=list(a), **options), *stand_ins)
    arguments = next(r for r in records if r.get("name") == "CustomKernel")["arguments"]
    # What stands before the launch shape differs between versions of MLX.
    end = next(i for i, argument in enumerate(arguments) if isinstance(argument, list))
    return arguments[0], arguments[1], arguments[end - 6 : end]


def _space(array):
    """MLX passes a small input in the constant address space."""
    return "c" if array.size < 8 else "i"


def _bytes(array):
    flat = mx.contiguous(mx.stop_gradient(array)).reshape(-1).view(mx.uint8)
    mx.eval(flat)
    return np.array(flat).tobytes()


class Emulator:
    """``launched`` maps each kernel variant that has run to its C++ text.

    With ``count``, each launch adds its kernel's name and its counters to ``counts``.
    """

    def __init__(self, toolchain, count=False):
        self.toolchain = toolchain
        self.launched = {}
        self.counts = []
        self._environment = {**os.environ, "EMULATOR_COUNT": "1"} if count else None

    def __call__(self, name, input_names, output_names, source, **definition):
        kernel = REAL_KERNEL(name, input_names, output_names, source, **definition)

        def run(*, inputs, init_value=None, stream=None, **options):
            assert init_value in (None, 0), "only zeroed outputs are emulated"
            variant, text, shape = _generated(kernel, inputs, options)
            program = self.launched[variant] = translate(
                variant, text, [*input_names, *output_names]
            )
            outputs = list(zip(options["output_shapes"], options["output_dtypes"]))
            sizes = [math.prod(extent) * dtype.size for extent, dtype in outputs]
            kind = "o" if init_value is None else "z"
            command = [*self.toolchain.build(program), *map(str, shape)]
            command += [f"{_space(a)}:{a.nbytes}:{n}" for a, n in zip(inputs, input_names)]
            command += [f"{kind}:{size}:{n}" for size, n in zip(sizes, output_names)]
            data = b"".join(map(_bytes, inputs))
            done = subprocess.run(
                command, input=data, capture_output=True, timeout=600, env=self._environment
            )
            if done.returncode:
                raise EmulatorError(f"{name}: {done.stderr.decode() or done.returncode}")
            if self._environment:
                counted = map(str.split, done.stderr.decode().splitlines())
                self.counts.append((name, Counter({key: int(value) for key, value in counted})))
            parts = np.split(np.frombuffer(done.stdout, np.uint8), np.cumsum(sizes)[:-1])
            return [mx.array(p).view(dtype).reshape(s) for p, (s, dtype) in zip(parts, outputs)]

        return run
