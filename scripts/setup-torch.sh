#!/usr/bin/env bash
# Makes .venv-torch: PyTorch, and on x86 Linux the real spconv, on top of .venv's packages.
# Run Python there as .venv-torch/run.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/setup.sh
folder=$PWD/.venv-torch
stamp=$({ cat "$0"; .venv/bin/python --version; pwd; } | cksum)
[ "$(cat "$folder/made-from" 2>/dev/null)" != "$stamp" ] || exit 0

rm -rf "$folder"
preload=
if [ "$(uname -sm)" = "Linux x86_64" ] && command -v micromamba >/dev/null; then
  # On Linux, pip's PyTorch brings several GB of CUDA.
  python=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_python_version())')
  micromamba create --quiet --yes --prefix "$folder" --channel conda-forge \
    "python=$python" "pytorch=2.13.0=cpu_mkl*" pip
  preload="LD_PRELOAD='$folder/lib/libstdc++.so.6'" # or MLX would load the system's older one first
else
  .venv/bin/python -m venv "$folder"
  "$folder/bin/python" -m pip install --quiet torch==2.13.0
fi
if [ "$(uname -sm)" = "Linux x86_64" ]; then
  "$folder/bin/python" -m pip install --quiet --constraint versions.txt spconv==2.3.8
fi

packages='import sysconfig; print(sysconfig.get_path("purelib"))'
echo "import site; site.addsitedir('$(.venv/bin/python -c "$packages")')" \
  >"$("$folder/bin/python" -c "$packages")/project.pth"
printf '#!/bin/sh\n%s exec "%s" "$@"\n' "$preload" "$folder/bin/python" >"$folder/run"
chmod +x "$folder/run"
echo "$stamp" >"$folder/made-from"
