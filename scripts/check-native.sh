#!/usr/bin/env bash
# Builds the MLX-free core four more ways and runs its checks. For Debian; see .ci/run for packages.
# QUICK=1 leaves out the optimized build with libc++, whose compilation check-macos-build.sh covers.
set -euo pipefail
cd "$(dirname "$0")/.."

check() { # name, runner, then CMake's arguments
  local name=$1 runner=$2
  shift 2
  echo "== $name"
  cmake -S native -B "build/$name" -G Ninja "$@" >/dev/null
  cmake --build "build/$name" | { grep -v '^\[' || true; }
  $runner "build/$name/check"
}

clang=-DCMAKE_CXX_COMPILER=clang++-19
[ -n "${QUICK:-}" ] || check libcxx env $clang -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS='-stdlib=libc++ -Werror' \
  -DLATTICE_CHECK_WIDE=ON
check address env $clang \
  -DCMAKE_CXX_FLAGS='-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all'
check thread env $clang -DCMAKE_CXX_FLAGS=-fsanitize=thread

if [ "$(uname -m)" = x86_64 ]; then
  check aarch64 qemu-aarch64 -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
    -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
    -DCMAKE_EXE_LINKER_FLAGS=-static
  echo "== the Metal emulator on aarch64"
  MLX_LATTICE_EMULATOR_CXX=aarch64-linux-gnu-g++ \
    MLX_LATTICE_EMULATOR_RUNNER='qemu-aarch64 -L /usr/aarch64-linux-gnu' \
    .venv/bin/python -m pytest -q -m metal -k gradients_of_the_worked_example tests/ops/test_conv.py
fi

[ -z "${QUICK:-}" ] || exit 0
echo "== the binding layer, with clang and libc++"
site=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
headers=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
printf '%s\n' native/bind/*.cpp | xargs -P 2 -n 1 clang++-19 -std=c++20 -stdlib=libc++ -fsyntax-only -Wall -Werror \
  -DPy_LIMITED_API=0x030C0000 -include cstdio -I native -isystem "$site/mlx/include" -isystem "$site/nanobind/include" -isystem "$headers"
