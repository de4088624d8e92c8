#!/usr/bin/env bash
# Prints the path of a wheel of this checkout, made from its sdist. It is built again only on change.
set -euo pipefail
cd "$(dirname "$0")/.."
sources=$(find pyproject.toml CMakeLists.txt native mlx_lattice metal lowering \
  -type f -not -name '*.pyc' | sort | xargs cksum | cksum | cut -d ' ' -f 1)
folder=$PWD/build/wheel/$sources
if ! ls "$folder"/*.whl 2>/dev/null; then
  rm -rf build/wheel && mkdir -p "$folder"
  .venv/bin/python -m build --outdir "$folder" . >"$folder/log" 2>&1 || { cat "$folder/log" >&2; exit 1; }
  ls "$folder"/*.whl
fi
