"""Runs Metal source on a Linux CPU, as a drop-in for ``mx.fast.metal_kernel``.

MLX generates the source and the launch shape, ``translate`` makes C++ of it, ``toolchain`` builds
it with ``runtime/``, and a subprocess runs it while checking every memory access and barrier.
It evaluates at once, so it works under ``mx.grad`` but not on arrays that ``mx.compile`` traces.
"""

import math
import os
import subprocess
from collections import Counter
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from .toolchain import EmulatorError, Toolchain, clang, default_toolchain, lint
from .translate import translate

__all__ = [
    "Emulator",
    "EmulatorError",
    "Launch",
    "Toolchain",
    "clang",
    "default_toolchain",
    "launching",
    "lint",
]

REAL_KERNEL = mx.fast.metal_kernel
_gather_mm = mx.gather_mm


def gather_mm(a, b, **options):
    """MLX's CPU lacks it in half precision. A GPU sums in float32, and rounds each result."""
    return _gather_mm(a.astype(mx.float32), b.astype(mx.float32), **options).astype(a.dtype)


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


class Launch(NamedTuple):
    """What MLX would hand to Metal. ``shape`` is the grid and then the threadgroup."""

    name: str
    text: str
    program: str
    shape: list[int]
    inputs: dict[str, mx.array]
    outputs: dict[str, tuple[tuple[int, ...], mx.Dtype]]
    zeroed: bool

    @property
    def output_bytes(self):
        return [math.prod(extent) * dtype.size for extent, dtype in self.outputs.values()]

    def run(self, toolchain, count=0):
        """Its outputs' bytes, and with ``count`` the counters of one threadgroup in so many."""
        command = [*toolchain.build(self.program), *map(str, self.shape)]
        command += [f"{_space(a)}:{a.nbytes}:{name}" for name, a in self.inputs.items()]
        kind = "z" if self.zeroed else "o"
        command += [f"{kind}:{size}:{name}" for size, name in zip(self.output_bytes, self.outputs)]
        data = b"".join(map(_bytes, self.inputs.values()))
        environment = {**os.environ, "EMULATOR_COUNT": str(count)} if count else None
        done = subprocess.run(
            command, input=data, capture_output=True, timeout=600, env=environment
        )
        if done.returncode:
            raise EmulatorError(f"{self.name}: {done.stderr.decode() or done.returncode}")
        counted = map(str.split, done.stderr.decode().splitlines() if count else [])
        return done.stdout, Counter({key: int(value) for key, value in counted})


def launching(handle):
    """A drop-in for ``mx.fast.metal_kernel``, whose launches return ``handle(launch)``."""

    def metal_kernel(name, input_names, output_names, source, **definition):
        kernel = REAL_KERNEL(name, input_names, output_names, source, **definition)

        def run(*, inputs, init_value=None, stream=None, **options):
            assert init_value in (None, 0), "only zeroed outputs are emulated"
            variant, text, shape = _generated(kernel, inputs, options)
            program = translate(variant, text, [*input_names, *output_names])
            outputs = dict(
                zip(output_names, zip(options["output_shapes"], options["output_dtypes"]))
            )
            named = dict(zip(input_names, inputs))
            return handle(Launch(variant, text, program, shape, named, outputs, init_value == 0))

        return run

    return metal_kernel


class Emulator:
    """``launched`` maps each kernel variant that has run to its C++ text.

    With ``count``, each launch adds its kernel's name and its counters to ``counts``.
    """

    def __init__(self, toolchain, count=False):
        self.toolchain = toolchain
        self.launched = {}
        self.counts = []
        self._is_counting = count

    def __call__(self, *arguments, **definition):
        return launching(self._run)(*arguments, **definition)

    def _run(self, launch):
        self.launched[launch.name] = launch.program
        data, counts = launch.run(self.toolchain, int(self._is_counting))
        if self._is_counting:
            self.counts.append((launch.name, counts))
        parts = np.split(np.frombuffer(data, np.uint8), np.cumsum(launch.output_bytes)[:-1])
        outputs = launch.outputs.values()
        return [mx.array(p).view(dtype).reshape(s) for p, (s, dtype) in zip(parts, outputs)]
