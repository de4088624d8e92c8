#!/usr/bin/env bash
# Runs the tests on an installed wheel, beside other versions than those of versions.txt. For Linux.
# usage: check-versions.sh mlx|lowest|newest [PYTEST_ARGUMENT ...]
#   mlx      the oldest MLX that a Mac may have, so without the CPU kernels; then rebuilds for it
#   lowest   every other dependency at its lower bound
#   newest   every dependency at its newest, which it lists at the end for versions.txt
# QUICK=1 runs a few of the tests, and does not rebuild.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD kind=$1 wheel=$(bash scripts/wheel.sh)
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

.venv/bin/python -m venv "$work/env"
export PATH=$work/env/bin:$PATH
tools="scipy pytest pytest-xdist hypothesis plyfile pypcd4"
if [ "$kind" = lowest ]; then
  pip install --quiet --no-compile "$wheel" $tools $(python scripts/requirements.py lowest)
elif [ "$kind" = newest ]; then
  pip install --quiet --no-compile "$wheel[dev]" scikit-build-core
else
  pip install --quiet --no-compile --constraint versions.txt "$wheel[entropy,plot,e57,units]" $tools
  pip install --quiet --no-compile --no-warn-conflicts "mlx[cpu]==$(sed -n 's/.*"mlx>=\([0-9.]*\).*/\1/p' pyproject.toml)"
fi

# A checkout without the package's source, so that the wheel is what is imported.
mkdir -p "$work/main" build/emulator
cp -R tests benchmarks examples docs scripts README.md LICENSE Makefile pyproject.toml "$work/main"
ln -s "$root/build" "$work/main/build"
[ ! -d ../shared ] || ln -s "$root/../shared" "$work/shared"
cd "$work/main"

mlx-lattice doctor | sed -n '1p;/not in use/p;$p'
python examples/artifact_round_trip.py
[ -z "${QUICK:-}" ] || set -- tests/{platforms,core,extend,test_stored.py} \
  tests/artifact/test_export.py tests/metal/test_first_use.py "$@"
python -m pytest -q -n auto --maxprocesses 4 --ignore tests/test_imports.py "$@"

if [ "$kind" = mlx ] && [ -z "${QUICK:-}" ]; then
  bash "$root/scripts/rebuild.sh"
  mlx-lattice doctor | sed -n '1p;/^backend/p;$p'
fi
[ "$kind" != newest ] || pip freeze --exclude mlx-lattice
