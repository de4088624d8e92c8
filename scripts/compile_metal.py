"""Compiles every Metal variant with Apple's offline compiler, which needs Xcode but no GPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
from metal_names import preamble

from mlx_lattice.kernels import FLOATS, every_variant

from emulator.sources import generated_sources

COMPILER = "xcrun -sdk macosx metal -std=metal3.1 -fno-fast-math -x metal -c - -o /dev/null"


def main() -> int:
    before = preamble(Path(mx.__file__).parent / "lib" / "libmlx.dylib")
    sources = generated_sources(v for dtype in FLOATS for v in every_variant(dtype))

    def compiles(name: str) -> bool:
        text = before + sources[name]
        done = subprocess.run(COMPILER.split(), input=text, text=True, capture_output=True)
        if done.returncode:
            print(f"== {name}\n{done.stderr}")
        return not done.returncode

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = sum(pool.map(compiles, sources))
    print(f"{passed} of {len(sources)} programs compile")
    return int(passed < len(sources))


if __name__ == "__main__":
    sys.exit(main())
