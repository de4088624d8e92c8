BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4
# These two pin OpenBLAS to a slow kernel, which would flatter every ratio.
BENCH := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python
NATIVE := $(shell find native metal tests/emulator -name '*.cpp' -o -name '*.h')

.PHONY: demo test test-torch test-metal test-native test-sanitized test-install test-oldest-mlx test-lowest test-newest test-macos-build stress lint format reference bench bench-torch bench-metal bench-events peers setup

demo:
	@bash scripts/setup.sh plot
	$(BIN)/mlx-lattice demo --out runs/demo

test: setup
	$(PYTEST)

test-metal: setup
	$(PYTEST) -m metal

test-torch:
	@bash scripts/setup-torch.sh
	.venv-torch/run -m pytest -q -n 2 tests/torch_front_end/test_*.py $(ARGS)

test-native: setup
	bash scripts/check-native.sh

test-sanitized: setup
	bash scripts/check-sanitized.sh $(ARGS)

test-install: setup
	bash scripts/check-install.sh

test-oldest-mlx: setup
	bash scripts/check-versions.sh mlx $(ARGS)

test-lowest: setup
	bash scripts/check-versions.sh lowest $(ARGS)

test-newest: setup
	bash scripts/check-versions.sh newest $(ARGS)

test-macos-build: setup
	bash scripts/check-macos-build.sh

stress: setup
	$(PYTEST) -n 0 -m stress

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: setup
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

reference: setup
	$(BIN)/python -m scripts.reference docs/reference

bench: setup
	$(BENCH) -m benchmarks.convolution $(ARGS)

bench-metal: setup
	PYTHONPATH=tests $(BENCH) -m benchmarks.metal $(ARGS)

bench-torch:
	@bash scripts/setup-torch.sh
	.venv-torch/run -m benchmarks.torch_models $(ARGS)

bench-events: setup
	$(BENCH) -m benchmarks.events $(ARGS)

peers:
	bash scripts/peers.sh

setup:
	@bash scripts/setup.sh
