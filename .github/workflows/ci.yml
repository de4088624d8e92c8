name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
        python: ["3.12", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install clang for the Metal emulator
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y clang-19
      - run: make lint
      - run: make test
      - name: Install a wheel built from the sdist, and run it
        run: make test-install ROUTES=wheel
      - name: Build the wheel and the sdist
        run: .venv/bin/python -m build
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}-${{ matrix.python }}
          path: dist/
