PYTHON ?= python3
FREE_THREADED ?= python3.14t
CUDA ?= cuda13
JOBS ?= 2
VENV := .venv
BIN := $(VENV)/bin

# The tests start hundreds of processes, each of which would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

# Test files run side by side. Idle threads must then sleep, or they spin on another file's core.
pytest = OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(1)/bin/python -m pytest \
	--numprocesses $(JOBS) --dist loadfile
# `make test` has four times as many random pipelines.
FEW_PIPELINES := COLTILE_PIPELINES=15
QUICK := not slow and not shim
TRAINER_TESTS := tests/interop tests/training $(addprefix tests/models/test_,model_files.py scoring.py serving.py)
# What is tested together with trainers, servers, other processes, other libraries' CSV writers or a C++ compiler.
OUTER_TESTS := $(TRAINER_TESTS) tests/cli tests/cluster tests/system/test_deploy.py \
	$(addprefix tests/io/test_,remote.py csv.py csv_lines.py delta.py feeding.py) \
	$(addprefix tests/devices/test_,cuda.py shim.py batch_counts.py)
GPU_VENV := .venv-$(if $(SHIM),bare,$(CUDA))
LOWEST := .venv-lowest
# Tests whose parameters are types, encodings or writers, which releases of NumPy, Numba and pyarrow treat differently.
TYPE_TESTS := tests/columns tests/expr tests/table tests/types tests/binning/test_bins.py tests/jobs/test_ingest.py \
	$(addprefix tests/devices/test_,kernels.py cpu_paths.py) \
	$(addprefix tests/io/test_,csv_types.py format.py pages.py parquet_inputs.py writers_hints.py)
LOWEST_EXTRAS := dataframe delta lightgbm plot s3 sklearn xgboost

.PHONY: demo test test-quick test-lowest test-newest test-free-threaded test-newest-xgboost free-threaded-env
.PHONY: gpu-env test-gpu lint bench bench-gpu gpu-report

demo: $(VENV)/.has-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(call pytest,$(VENV)) $(ARGS)

test-quick: $(VENV)/.has-test
	$(FEW_PIPELINES) $(call pytest,$(VENV)) -m "$(QUICK) and not cluster" \
		$(addprefix --ignore ,$(OUTER_TESTS)) $(ARGS)

# The quick tests, with the outer ones and those on a cluster, on the lowest versions that pyproject.toml allows.
# One case of a test is enough to meet a call that an old release lacks. PyTorch, CatBoost and CUDA are left out.
# Two releases of Numba would overwrite each other's cache.
test-lowest: $(LOWEST)/.has-lowest
	$(FEW_PIPELINES) NUMBA_CACHE_DIR=$(CURDIR)/$(LOWEST)/kernels $(call pytest,$(LOWEST)) -m "$(QUICK)" \
		--one-case $(addprefix --all-cases=,$(TYPE_TESTS)) \
		-k "not catboost" --ignore tests/interop/test_torch.py --ignore tests/tileplan $(ARGS)

# The cluster tests on the newest Dask. The main environment has the release that dask-cuda pins.
test-newest:
	$(MAKE) VENV=.venv-newest .venv-newest/.has-cluster-test
	.venv-newest/bin/python -m pip install --quiet --upgrade dask distributed
	$(call pytest,.venv-newest) tests/*/test_cluster*.py $(ARGS)

free-threaded-env:
	$(MAKE) PYTHON=$(FREE_THREADED) VENV=.venv-free .venv-free/.has-free-threaded-test

# Reading, fitting, clusters and LightGBM without the GIL. XGBoost has its turn in the next target.
test-free-threaded: free-threaded-env
	$(FEW_PIPELINES) $(call pytest,.venv-free) -m "$(QUICK)" tests/cluster \
		tests/jobs/test_fit.py $(addprefix tests/io/test_,pages.py ranges.py) tests/system/test_pipelines.py $(ARGS)
	$(call pytest,.venv-free) -m "$(QUICK)" -k lightgbm $(TRAINER_TESTS) \
		--ignore tests/training/test_other_types.py --ignore tests/interop/test_torch.py $(ARGS)

# Every test of XGBoost, on its newest release. Python 3.11 gets none after 3.2, so this shares the environment above.
test-newest-xgboost: free-threaded-env
	.venv-free/bin/python -m pip install --quiet --upgrade "xgboost>=3.3" onnxmltools onnxruntime
	$(call pytest,.venv-free) -k "xgboost or not lightgbm" $(TRAINER_TESTS) tests/cli/test_models.py \
		--ignore tests/interop/test_torch.py $(ARGS)

test-gpu: gpu-env
	$(GPU_VENV)/bin/python -m pytest --require-gpu -m gpu $(ARGS)

# The main environment pins packages that are built for CUDA 13, so each CUDA release has its own.
gpu-env:
	$(MAKE) VENV=$(GPU_VENV) $(GPU_VENV)/$(if $(SHIM),.has-bare,.with-$(CUDA))

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: gpu-env
	$(GPU_VENV)/bin/python -m benchmarks.gpu_report data kernels builds

# SHIM=1 needs no card: it runs at a tiny size on the tests' stand-in for one, with no optional package.
gpu-report: gpu-env
	$(GPU_VENV)/bin/python -m benchmarks.gpu_report $(if $(SHIM),--shim) $(ARGS)

# Dependency groups need pip 25.1.
$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable . --group $*
	touch $@

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*,dataframe,lightgbm,torch]" --group quick-test
	touch $@

# Each bound is pinned without regard to the others, so one that cannot be installed is an error here.
$(LOWEST)/.has-lowest: pyproject.toml | $(VENV)/.has-test
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(LOWEST) --resolution lowest --no-deps \
		pyproject.toml $(addprefix --extra ,$(LOWEST_EXTRAS)) --output-file $(LOWEST)/pins.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --editable . --requirements $(LOWEST)/pins.txt --group quick-test
	touch $@
