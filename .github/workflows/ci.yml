name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.12", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install clang for the Metal emulator
        run: sudo apt-get update && sudo apt-get install -y clang-19
      - run: make lint
      - run: make test test-torch

  macos:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26] # the second has the Xcode that knows Metal 4
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make setup
      - name: Test on the CPU
        run: .venv/bin/python -m pytest -q -n auto --cpu -m 'not metal and not stress'
      - run: make test-torch ARGS=--cpu
      - name: Compile every Metal variant with Apple's compiler
        run: PYTHONPATH=tests .venv/bin/python -m scripts.compile_metal
      - name: Look for a Metal device
        id: metal
        run: |
          mkdir metal-report
          if .venv/bin/python -c 'import mlx.core as mx; mx.eval(mx.add(1, 1, stream=mx.gpu))'; then
            echo "found=true" >>"$GITHUB_OUTPUT"
          else
            echo "This runner has no Metal device, so no Metal kernel ran." |
              tee metal-report/none.txt "$GITHUB_STEP_SUMMARY"
          fi
      # A hosted runner's GPU is virtual and may lack SIMD-group matrices, so these only report.
      - name: Doctor
        if: steps.metal.outputs.found
        continue-on-error: true
        timeout-minutes: 10
        shell: bash
        run: .venv/bin/mlx-lattice doctor --json 2>&1 | tee metal-report/doctor.txt
      - name: Metal tests
        if: steps.metal.outputs.found
        continue-on-error: true
        timeout-minutes: 20
        shell: bash
        run: make test-metal 2>&1 | tee metal-report/tests.txt
      - name: Bench
        if: steps.metal.outputs.found
        continue-on-error: true
        timeout-minutes: 15
        shell: bash
        run: .venv/bin/mlx-lattice bench 2>&1 | tee metal-report/bench.txt
      - uses: actions/upload-artifact@v4
        with:
          name: metal-report-${{ matrix.os }}
          path: metal-report

  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.12
      - run: pip install 'cibuildwheel>=3,<5' && cibuildwheel --output-dir dist
      - name: Install it on each Python, and run it
        env:
          MLX_LATTICE_BACKEND: native
          ROUTES: wheel
        run: WHEEL=$(echo "$PWD"/dist/*.whl) bash scripts/check-install.sh python3.12 python3.13
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl

  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: [linux, macos, wheel]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          pattern: wheel-*
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --generate-notes
          gh release upload "$GITHUB_REF_NAME" dist/*.whl --clobber
