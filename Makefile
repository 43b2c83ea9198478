PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The workers, and later runs, share compiled code.
PYTEST := JAX_COMPILATION_CACHE_DIR="$(abspath $(VENV))/compiled" \
	JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 $(BIN)/pytest -n 2 --dist loadgroup

.PHONY: demo test test-slow test-compiling test-simulations
.PHONY: lint docs check-package benchmark accuracy gpu

demo: $(VENV)/.plot
	$(BIN)/python -m sokolstat

test: $(VENV)/.test
	$(PYTEST) -m "not slow"

test-slow: test-compiling test-simulations

test-compiling: $(VENV)/.test
	$(PYTEST) -m "slow and not heavy"

test-simulations: $(VENV)/.test
	XLA_FLAGS=--xla_backend_optimization_level=1 $(PYTEST) -m heavy

lint: $(VENV)/.lint $(VENV)/.plot
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" zensical build --strict --clean

# Builds the sdist, and the wheel from it. The package in each must be exactly the tracked files.
# Then the demo runs away from the checkout with no extras: from the wheel, and from the last commit.
check-package: $(VENV)/.package
	rm -rf dist
	$(BIN)/python -m build --quiet
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	git ls-files sokolstat | sort > "$$scratch/tracked"; \
	tar -tzf dist/*.tar.gz | cut -d/ -f2- | grep / | sort | diff "$$scratch/tracked" -; \
	$(BIN)/python -m zipfile --list dist/*.whl | awk 'NR > 1 && !/dist-info/ {print $$1}' \
		| sort | diff "$$scratch/tracked" -; \
	$(BIN)/python -m venv "$$scratch/env"; cd "$$scratch"; \
	env/bin/pip install --quiet --no-compile "$(CURDIR)"/dist/*.whl; \
	env/bin/python -I -m sokolstat; \
	env/bin/pip uninstall --quiet --yes sokolstat; \
	env/bin/pip install --quiet --no-compile "git+file://$(CURDIR)"; \
	env/bin/python -I -m sokolstat

benchmark: $(VENV)/.peers
	$(BIN)/python -m benchmarks

accuracy: $(VENV)/.peers
	set -e; for study in networks lasso nuisance orders; do \
		$(BIN)/python -m benchmarks.accuracy.$$study; done

# The tests and the benchmarks on a GPU. It fails at once if JAX finds none.
gpu: export JAX_PLATFORMS = cuda,cpu
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu: $(VENV)/.cuda $(VENV)/.peers
	$(BIN)/python -c 'import jax; print(jax.devices("gpu"))'
	$(MAKE) test test-slow benchmark
	$(BIN)/python -m benchmarks.gpu

$(VENV)/.peers: $(VENV)/.benchmark
	$(BIN)/pip install --quiet --no-deps lingam pygam psy semopy  # they pin an old SciPy
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that a target installs only what it needs.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
