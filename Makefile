PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA ?= $(VENV)/cuda
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install quickstart test parity lint gpu-check benchmarks

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "memojax needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable ".[test]"
	touch $@

$(VENV)/.parity: $(VENV)/.installed
	$(PIP) --editable ".[test,parity]"
	touch $@

# JAX's CUDA compiler and ptxas get a folder of their own. In the environment, memojax would take them for a GPU build.
$(CUDA)/.installed: constraints.txt | $(VENV)/.installed
	rm -rf $(CUDA)/jax_* $(CUDA)/nvidia*
	version=$$($(BIN)/python -c 'import jaxlib.version as v; print(v.__version__)') && \
	$(PIP) --no-deps --target $(CUDA) jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version nvidia-cuda-nvcc==13.0.88
	touch $@

quickstart: install
	$(BIN)/memojax run

# These tests compile hundreds of tiny programs, which the flags and tests/quick.py make quicker. Each of the two
# processes keeps to one thread, since idle ones spin and slow the other. The parity tests go without all this.
test: export QUICK_TESTS = 1
test: export PJRT_NPROC = 1
test: export OPENBLAS_NUM_THREADS = 1
test: export XLA_FLAGS = --xla_backend_optimization_level=1 --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1
test: install
	$(BIN)/python -m pytest --ignore=tests/parity --numprocesses=2 --dist=loadfile --no-loadscope-reorder

parity: $(VENV)/.parity
	$(BIN)/python -m pytest tests/parity

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

gpu-check: install $(CUDA)/.installed
	PYTHONPATH=$(CUDA) PATH="$(abspath $(CUDA))/nvidia/cu13/bin:$$PATH" $(BIN)/python -m benchmarks.gpu_check --json=$(CUDA)/projection.json

benchmarks: $(VENV)/.parity
	$(BIN)/python -m benchmarks.all
