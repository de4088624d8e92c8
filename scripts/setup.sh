#!/usr/bin/env bash
# Makes .venv with an editable install, and rebuilds the extension when its sources have changed.
# Written for the bash 3.2 that macOS ships.
set -euo pipefail
cd "$(dirname "$0")/.."

suitable() {
  "$1" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 12))' >/dev/null 2>&1
}

candidates() {
  for name in python3 python3.12 python3.13 python3.14; do command -v "$name" || true; done
  ls -d "$(pyenv root 2>/dev/null || echo "$HOME/.pyenv")"/versions/3.*/bin/python3 2>/dev/null || true
  ls -d /opt/homebrew/opt/python@3.*/libexec/bin/python3 2>/dev/null || true
  ls -d /usr/local/opt/python@3.*/libexec/bin/python3 2>/dev/null || true
  uv python find '>=3.12' 2>/dev/null || true
}

find_python() {
  { [ -n "${PYTHON:-}" ] && echo "$PYTHON" || candidates; } | while read -r python; do
    if suitable "$python"; then echo "$python"; fi
  done | sed -n 1p
}

if ! suitable .venv/bin/python; then
  python=$(find_python)
  if [ -z "$python" ]; then
    echo "mlx-lattice needs Python 3.12 or later, with venv. Install one (brew install python@3.12," >&2
    echo "uv python install 3.12, pyenv install 3.12 or apt install python3.12-venv), or set PYTHON." >&2
    exit 1
  fi
  echo "Making .venv with $python"
  "$python" -m venv --clear .venv
fi

stamp=.venv/built-from
# New modules count too, because the editable install maps lowering/ and metal/ file by file.
sources=$({ find pyproject.toml CMakeLists.txt native -type f | sort | xargs cat; pwd; ls lowering/*.py metal/*.*; } | cksum)
if [ "$(cat "$stamp" 2>/dev/null)" != "$sources" ]; then
  if ! "${CXX:-c++}" --version >/dev/null 2>&1; then
    echo "mlx-lattice needs a C++20 compiler: xcode-select --install, or apt install g++." >&2
    exit 1
  fi
  echo "Installing mlx-lattice and compiling its kernels, which takes a minute or two"
  .venv/bin/python -m pip install --quiet --editable '.[dev]'
  echo "$sources" >"$stamp"
fi
