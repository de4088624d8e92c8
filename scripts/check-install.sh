#!/usr/bin/env bash
# Installs the project as users will, outside the checkout, and runs it.
# usage: check-install.sh [PYTHON ...]   The default is each Python from 3.12 to 3.14 that is found.
# ROUTES chooses among wheel and git. One wheel serves every Python, on a PATH with no compiler;
# WHEEL names one that is built already. QUICK=1 leaves out the demo.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD wheel=${WHEEL:-$(bash scripts/wheel.sh)}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if [ $# = 0 ]; then
  for minor in 12 13 14; do
    for python in "$(command -v "python3.$minor")" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.$minor.*/bin/python3; do
      if "$python" -c 'import ensurepip' 2>/dev/null; then set -- "$@" "$python" && break; fi
    done
  done
  [ $# -gt 0 ] || set -- "$root/.venv/bin/python"
fi

sed -n '/^```python/,/^```$/{/^```/d;p;}' README.md >"$work/readme.py"
cp examples/artifact_round_trip.py "$work"
cd "$work"
alone() { PATH=$work/env/bin "$@"; }

for python in "$@"; do
  for route in ${ROUTES:-wheel git}; do
    echo "== $route, $("$python" --version)"
    rm -rf env run
    "$python" -m venv env
    if [ "$route" = wheel ]; then
      alone pip install --quiet --no-compile "$wheel"
    else
      env/bin/pip install --quiet "git+file://$root"
    fi
    alone mlx-lattice doctor | tail -n 1
    alone python readme.py
    if [ -z "${QUICK:-}" ]; then
      alone mlx-lattice demo --out run 2>log | tail -n 6 || { cat log; exit 1; }
    fi
    alone mlx-lattice export builtin:airborne --out run/bundle
    alone python artifact_round_trip.py
    alone python - "$root" <<'PYTHON'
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
assert info["native_problem"] is None, info
print(info)
PYTHON
  done
done
