PYTHON ?= python3
CUDA ?= cuda13
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test test-newest test-gpu lint bench bench-gpu

demo: $(VENV)/.has-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest $(ARGS)

# The cluster tests on the newest Dask. The main environment has the release that dask-cuda pins.
test-newest:
	$(MAKE) VENV=.venv-newest .venv-newest/.has-cluster-test
	.venv-newest/bin/python -m pip install --quiet --upgrade dask distributed
	.venv-newest/bin/python -m pytest tests/test_cluster*.py $(ARGS)

test-gpu: $(VENV)/.has-test $(VENV)/.with-$(CUDA)
	$(BIN)/python -m pytest --require-gpu -m gpu $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: $(VENV)/.has-demo $(VENV)/.with-$(CUDA)
	$(BIN)/python -m benchmarks.gpu_kernels
	$(BIN)/python -m benchmarks.gpu_build

# Dependency groups need pip 25.1.
$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable . --group $*
	touch $@

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
