#!/usr/bin/env bash
# Installs the project as users will, outside the checkout, and runs it.
# usage: check-install.sh [PYTHON ...]   The default is the Python behind .venv.
# ROUTES chooses among wheel and git. REBUILD=1 then follows docs/backends.md to build again, for the
# versions in MLX and NANOBIND, which by default are the pinned ones.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
[ $# -gt 0 ] || set -- "$root/.venv/bin/python"

.venv/bin/python -m build --sdist --outdir "$work" . >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
cp examples/artifact_round_trip.py "$work"
cd "$work"

for python in "$@"; do
  for route in ${ROUTES:-wheel git}; do
    echo "== $route, $("$python" --version)"
    rm -rf env wheels run
    "$python" -m venv env
    if [ "$route" = wheel ]; then
      env/bin/pip wheel --quiet --no-deps --no-cache-dir --wheel-dir wheels ./*.tar.gz
      env/bin/pip install --quiet wheels/*.whl
    else
      env/bin/pip install --quiet "git+file://$root"
    fi
    env/bin/mlx-lattice demo --out run 2>log | tail -n 6 || { cat log; exit 1; }
    env/bin/mlx-lattice doctor | tail -n 1
    env/bin/mlx-lattice export run --out run/bundle
    env/bin/python artifact_round_trip.py
    env/bin/python - "$root" <<'PYTHON'
import sys
from importlib.resources import files
from pathlib import Path

import mlx_lattice

assert Path(mlx_lattice.__file__).is_relative_to(sys.prefix), mlx_lattice.__file__
assert files("mlx_lattice").joinpath("py.typed").is_file()
for folder in ("metal", "lowering"):
    for source in Path(sys.argv[1], folder).glob("*.*"):
        assert files(f"mlx_lattice.{folder}").joinpath(source.name).read_bytes() == source.read_bytes()
info = mlx_lattice.backend_info()
assert info["backend"] == ("metal" if info["capabilities"]["metal"] else "native"), info
print(info)
PYTHON
  done
done

if [ -n "${REBUILD:-}" ]; then
  pinned() { sed -n "s/.*\"$1==\([0-9.]*\).*/\1/p" "$root/pyproject.toml" | sed -n 1p; }
  export MLX=${MLX:-$(pinned mlx)} NANOBIND=${NANOBIND:-$(pinned nanobind)} PATH=$work/env/bin:$PATH
  echo "== rebuilt for MLX $MLX"
  tar xzf ./*.tar.gz
  (cd mlx_lattice-*/ && sed -n '/^```bash/,/^```$/{/^```/d;p;}' docs/backends.md | bash -e) >log 2>&1 ||
    { cat log; exit 1; }
  tail -n 1 log
fi
