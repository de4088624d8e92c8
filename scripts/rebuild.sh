#!/usr/bin/env bash
# Builds this checkout for the MLX of the active environment, and installs it there.
# It needs a C++20 compiler. PYTHON names another environment's interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}

# The build tools go beside the environment, which keeps the versions that it has.
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
"$python" -m pip install --quiet --target "$tools" scikit-build-core cmake ninja \
  "nanobind==${NANOBIND:-$(sed -n 's/.*"nanobind==\([0-9.]*\)".*/\1/p' pyproject.toml | sed -n 1p)}"
PYTHONPATH=$tools PATH=$tools/bin:$PATH \
  "$python" -m pip install --quiet --no-build-isolation --no-deps --force-reinstall .
"$python" -P -c '
import sys, mlx_lattice
problem = mlx_lattice.backend_info()["native_problem"]
sys.exit(f"The CPU kernels are still not in use: {problem}" if problem else print("Rebuilt."))'
