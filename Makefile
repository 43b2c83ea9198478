PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMPILING := tests/test_contract.py tests/test_docs.py

.PHONY: demo test test-slow lint check-wheel benchmark

demo: $(VENV)/.plot
	$(BIN)/python -m sokolstat

test: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow"

test-slow: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist loadgroup -m slow $(COMPILING)
	$(BIN)/pytest -n 2 --dist loadgroup -m slow --optimise $(COMPILING:%=--ignore=%)

lint: $(VENV)/.lint $(VENV)/.plot
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

# The demo, from a wheel with no extras, away from the checkout.
check-wheel: $(BIN)/python
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir "$$scratch" . && \
	$(PYTHON) -m venv "$$scratch/env" && cd "$$scratch" && \
	env/bin/pip install --quiet sokolstat-*.whl && env/bin/python -m sokolstat

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.curves
	$(BIN)/python -m benchmarks.recovery
	$(BIN)/python -m benchmarks.lasso
	$(BIN)/python -m benchmarks.denoising
	$(BIN)/python -m benchmarks.nuisance
	$(BIN)/pip install --quiet --no-deps lingam pygam psy semopy  # they pin an old SciPy
	$(BIN)/python -m benchmarks.processes
	$(BIN)/python -m benchmarks.counting

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that a target installs only what it needs.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
