PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint matrix environment

demo:
	@$(PYTHON) -m ci.environment --demo $(VENV)
	$(BIN)/accel bench

test: environment
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: environment
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror kernels/native/*.h kernels/native/*.cpp ci/native/*.cpp benchmarks/*.cpp

matrix:
	$(PYTHON) -m ci.run_matrix

environment:
	@$(PYTHON) -m ci.environment $(VENV)
