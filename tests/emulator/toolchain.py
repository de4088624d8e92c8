"""Builds translated kernels with g++ or clang, and lints them with clang."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .translate import MARKER

RUNTIME = Path(__file__).with_name("runtime")
CACHE = Path(__file__).parents[2] / "build" / "emulator"

_CHECKS = "thread,signed-integer-overflow,integer-divide-by-zero,shift,bounds"


class EmulatorError(Exception):
    pass


def _run(*command, text=None):
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True)
    if done.returncode:
        raise EmulatorError(done.stderr)
    return done


@functools.cache
def clang():
    """A clang++ of version 19 or later, or None."""
    for name in ("clang++-19", "clang++"):
        if shutil.which(name) and int(_run(name, "-dumpversion").stdout.split(".")[0]) >= 19:
            return name
    return None


def _cached(key, make):
    """The file that ``make(path)`` writes, made once for this key and this runtime."""
    runtime = [path.read_text() for path in sorted(RUNTIME.iterdir())]
    path = CACHE / hashlib.sha256(repr((key, runtime)).encode()).hexdigest()[:24]
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            make(Path(folder) / "out")
            os.replace(Path(folder) / "out", path)
    return path


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    optimization: str = "-O1"  # -O0 also shows a stray load whose value is never used
    runner: tuple[str, ...] = ()  # for a cross-compiler
    flags: tuple[str, ...] = ()

    @property
    def is_clang(self):
        return "clang" in self.compiler

    def _runtime(self, name):
        command = self.compiler, "-std=c++17", "-O2", "-c", RUNTIME / name
        return _cached((self.compiler, name), lambda out: _run(*command, "-o", out))

    @functools.cache  # noqa: B019
    def build(self, program):
        """The command that runs ``program``."""

        def make(out):
            # In Metal, 1.0 is a float.
            literals = (
                ["-Xclang", "-cl-single-precision-constant"]
                if self.is_clang
                else ["-fsingle-precision-constant"]
            )
            _run(
                self.compiler,
                "-x",
                "c++",
                "-std=c++14",
                self.optimization,
                "-w",
                "-nostdinc",
                "-fno-strict-aliasing",
                "-fno-exceptions",
                "-fno-math-errno",
                f"-fsanitize={_CHECKS}",
                "-fno-sanitize-recover=all",
                *literals,
                "-I",
                RUNTIME,
                *self.flags,
                "-c",
                "-",
                "-o",
                f"{out}.o",
                text=program,
            )
            runtime = [
                self._runtime(name) for name in ("scheduler.cpp", "memory.cpp", "counters.cpp")
            ]
            _run(
                self.compiler,
                "-static-libstdc++",
                "-static-libgcc",
                f"{out}.o",
                *runtime,
                "-o",
                out,
            )

        return [*self.runner, str(_cached((self, program), make))]


def default_toolchain():
    runner = tuple(os.environ.get("MLX_LATTICE_EMULATOR_RUNNER", "").split())
    return Toolchain(os.environ.get("MLX_LATTICE_EMULATOR_CXX") or clang() or "g++", runner=runner)


def lint(program):
    """Refuse what Metal 3.1 would, such as mixed or missing address spaces, double and lambdas."""
    off = (
        "cl_khr_fp64",
        "__opencl_c_fp64",
        "__opencl_c_program_scope_global_variables",
        "__opencl_c_device_enqueue",
    )
    done = _run(
        clang(),
        "-x",
        "clcpp",
        "-cl-std=clc++2021",
        "-cl-no-stdinc",
        "-nostdinc",
        "-fsyntax-only",
        "-Xclang",
        "-cl-ext=" + ",".join(f"-{name}" for name in off),
        "-Xclang",
        "-ast-dump",
        "-Wno-unknown-attributes",
        "-Wimplicit-float-conversion",
        "-Werror=vla",
        "-Werror=uninitialized",
        "-Werror=c++20-extensions",
        "-fno-color-diagnostics",
        "-I",
        RUNTIME,
        "-",
        text=program,
    )
    if found := re.search(
        r"kernel\.metal.*loses floating-point precision.*(bfloat|bf16).*", done.stderr
    ):
        raise EmulatorError(found[0])
    tree = done.stdout.partition(MARKER)[2].partition(" emu_entry ")[0]
    for line in tree.splitlines():
        # OpenCL gives an unqualified pointer its generic address space; Metal has none.
        unqualified = re.search(r"VarDecl .* ([a-z_]\w*) '(const )?__generic [^']*[*&]", line)
        if unqualified and unqualified[1] != "used":
            raise EmulatorError(f"{unqualified[1]!r} has no address space")
        if found := re.search(r"LambdaExpr|GotoStmt|CXXNewExpr|long long", line):
            raise EmulatorError(f"{found[0]} is not Metal 3.1")
