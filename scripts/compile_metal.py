"""Compiles every Metal variant with Apple's offline compiler, which needs Xcode but no GPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import mlx.core as mx

from mlx_lattice.kernels import FLOATS, every_variant

from .metal_names import preamble
from emulator.sources import generated_sources

COMPILER = "xcrun -sdk macosx metal -fno-fast-math -x metal -c - -o /dev/null"
VERSIONS = "3.1", "3.2", "4.0", "4.1"  # MLX's choices on macOS 14, 15, 26 and 27


def complaint(version: str, text: str) -> str | None:
    command = [*COMPILER.split(), f"-std=metal{version}"]
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    return done.stderr if done.returncode else None


def main() -> int:
    before = preamble(Path(mx.__file__).parent / "lib" / "libmlx.dylib")
    sources = generated_sources(v for dtype in FLOATS for v in every_variant(dtype, (8, 24, 64)))
    texts, failures = [before + text for text in sources.values()], 0
    for version in VERSIONS:
        if version != VERSIONS[0] and complaint(version, "") is not None:
            print(f"Metal {version}: this Xcode does not know it")
            continue
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            complaints = dict(zip(sources, pool.map(partial(complaint, version), texts)))
        failed = {name: text for name, text in complaints.items() if text is not None}
        for name, text in failed.items():
            print(f"== {name}\n{text}")
        print(f"Metal {version}: {len(sources) - len(failed)} of {len(sources)} programs compile")
        failures += len(failed)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
