#!/usr/bin/env bash
# The benchmarks' optional peers, each in its own environment. spconv's CPU wheel needs Python 3.11.
set -euo pipefail
cd "$(dirname "$0")/.."
bash scripts/setup.sh
"${PEER_PYTHON:-python3.11}" -m venv .venv-spconv
.venv-spconv/bin/python -m pip install --quiet torch==2.13.0 spconv==2.3.8
.venv/bin/python -m venv .venv-brainevent
.venv-brainevent/bin/python -m pip install --quiet brainevent numba scipy
