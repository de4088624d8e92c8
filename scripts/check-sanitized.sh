#!/usr/bin/env bash
# Runs the Python tests on an extension, binding layer included, that is built with AddressSanitizer
# and UBSan. For Linux with g++. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

env=build/sanitized
export PIP_CONSTRAINT=versions.txt
.venv/bin/python -m venv "$env"
# With the build tools in the environment, a second run compiles only what has changed.
"$env/bin/pip" install --quiet $(.venv/bin/python scripts/requirements.py build) cmake ninja
PATH=$PWD/$env/bin:$PATH CXX=g++ \
  CXXFLAGS='-g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all' \
  pip install --quiet --no-build-isolation '.[dev]' -Cbuild-dir="$env/objects" \
  -Cinstall.strip=false -Ccmake.define.CMAKE_CXX_FLAGS_RELEASE='-O1 -DNDEBUG'

# PDAL brings a newer C++ runtime, which the one that is loaded below would hide.
if pdal=$(command -v pdal); then
  mkdir -p "$env/tools"
  printf '#!/bin/sh\nLD_PRELOAD= exec "%s" "$@"\n' "$pdal" >"$env/tools/pdal"
  chmod +x "$env/tools/pdal"
  PATH=$PWD/$env/tools:$PATH
fi

# Python is built without the sanitizer and without C++, so both runtimes have to be loaded first.
# The sanitizer holds on to freed blocks, so tests of memory use are left out. So is the check of
# the reference pages, which imports the checkout and runs no kernel.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
  exec "$env/bin/python" -P -c '
import sys, mlx.core as mx, pytest
import mlx_lattice  # the installed one, before pytest puts the checkout on the path
mx.set_cache_limit(0)  # a recycled buffer may be larger than its array, which would hide an overrun
sys.exit(pytest.main(sys.argv[1:]))
' -q --capture=sys -m 'not metal and not stress' -k 'not portable and not memory' \
  --deselect tests/test_docs.py::test_the_reference_is_current_and_describes_every_name "$@"
