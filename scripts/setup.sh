#!/usr/bin/env bash
# Makes .venv with an editable install at the versions of versions.txt, and rebuilds the extension
# when its sources have changed.
# usage: setup.sh [EXTRA]   The default extra is dev. Written for the bash 3.2 that macOS ships.
set -euo pipefail
cd "$(dirname "$0")/.."
extra=${1:-dev}

refuse() {
  echo "mlx-lattice $*" >&2
  exit 1
}

if [ "$(uname -s)" = Darwin ]; then
  if [ "$(sysctl -n sysctl.proc_translated 2>/dev/null)" = 1 ]; then
    refuse "cannot run under Rosetta, for which there is no MLX. Start a shell with: arch -arm64 zsh"
  fi
  [ "$(uname -m)" = arm64 ] || refuse "needs Apple silicon: there is no MLX for an Intel Mac."
  version=$(sw_vers -productVersion)
  [ "${version%%.*}" -ge 14 ] || refuse "needs macOS 14 or later, as MLX does. This is $version."
fi

# Arguments: a Python, and the last minor version to accept. An Intel build finds no MLX on a Mac.
suitable() {
  "$1" -c '
import ensurepip, platform, sys, sysconfig
intel = sys.platform == "darwin" and platform.machine() != "arm64"
fits = (3, 12) <= sys.version_info[:2] <= (3, int(sys.argv[1]))
sys.exit(intel or not fits or bool(sysconfig.get_config_var("Py_GIL_DISABLED")))' "$2" >/dev/null 2>&1
}

candidates() {
  for name in python3 python3.12 python3.13 python3.14; do command -v "$name" || true; done
  ls -d "$(pyenv root 2>/dev/null || echo "$HOME/.pyenv")"/versions/3.*/bin/python3 2>/dev/null || true
  ls -d /opt/homebrew/opt/python@3.*/libexec/bin/python3 2>/dev/null || true
  uv python find '>=3.12' 2>/dev/null || true
}

# Every dependency has wheels up to Python 3.14. On a later one, lazrs and constriction need Rust.
find_python() {
  for last in 14 99; do
    { [ -n "${PYTHON:-}" ] && echo "$PYTHON" || candidates; } | while read -r python; do
      if suitable "$python" "$last"; then echo "$python"; fi
    done
  done | sed -n 1p
}

if ! suitable .venv/bin/python 99; then
  python=$(find_python)
  [ -n "$python" ] || refuse "needs Python 3.12 or later with venv, and on a Mac an arm64 build of it," \
    "not one for Intel or Rosetta. Install one (brew install python@3.12, uv python install 3.12," \
    "pyenv install 3.12 or apt install python3.12-venv), or set PYTHON."
  suitable "$python" 14 || echo "Python 3.12 to 3.14 is a safer choice: this one may need Rust." >&2
  echo "Making .venv with $python"
  "$python" -m venv --clear .venv
fi

stamp=.venv/built-from
# The names of the modules count too, because the editable install maps them file by file.
sources=$({ find pyproject.toml versions.txt CMakeLists.txt native -type f | sort | xargs cat; pwd; ls lowering/*.py metal/*.*; find mlx_lattice -name '*.py' | sort; } | cksum)
case $(cat "$stamp" 2>/dev/null) in
  "$sources dev" | "$sources $extra") exit ;; # dev includes every other extra
esac
"${CXX:-c++}" --version >/dev/null 2>&1 ||
  refuse "needs a C++20 compiler: xcode-select --install, or apt install g++."
echo "Installing mlx-lattice and compiling its kernels, which takes a minute or two"
# The first variable reaches the build's own environment too, and the second does from pip 26.2.
PIP_CONSTRAINT=versions.txt PIP_BUILD_CONSTRAINT=versions.txt \
  .venv/bin/python -m pip install --quiet --editable ".[$extra]"
echo "$sources $extra" >"$stamp"
