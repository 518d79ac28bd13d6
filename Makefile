# Every target sets up what it needs, in a virtual environment under .venvs/.

PYTHON ?= python3
# A JAX version, such as JAX=0.11.2. The default is the newest that PYTHON can run.
JAX ?=
# PyTorch is an oracle in the tests and a peer in the benchmarks. TORCH= leaves those tests out.
TORCH ?= torch==2.13.0
# What to pass to pytest, such as ARGS=tests/optimizers.
ARGS ?=

NAME := $(shell $(PYTHON) -c 'import sys; print("py%d.%d" % sys.version_info[:2])')-jax$(JAX)
VENV := .venvs/$(NAME)
BIN := $(VENV)/bin
CUDA := .venvs/$(NAME)-cuda
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
INSTALL = $(BIN)/uv pip install --quiet --python
JAX_PACKAGE := 'jax$(if $(GPU),[cuda12])$(if $(JAX),==$(JAX))'
# JAX and PyTorch, or several test workers, must be able to share one GPU.
export XLA_PYTHON_CLIENT_PREALLOCATE := false

.PHONY: demo test test-cuda test-notebooks test-package lint bench bench-all docs clean

demo: $(VENV)/.examples
	$(BIN)/python -m examples.flights

# The tests mostly compile. These flags spare LLVM's work, and leave XLA's fusions and buffers alone.
test: export XLA_FLAGS += --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true \
	--xla_cpu_parallel_codegen_split_count=1
test: $(VENV)/.test $(if $(TORCH),$(VENV)/torch)
	JAX_PLATFORMS=cpu $(BIN)/python -m pytest -q -n auto --dist worksteal $(ARGS)

test-cuda: $(CUDA)/ready
	JAX_PLATFORMS=cpu $(CUDA)/bin/python -m pytest -q -n auto tests/cuda $(ARGS)

test-notebooks: $(VENV)/.notebooks
	$(BIN)/python .ci/run_notebooks.py

test-package: $(BIN)/uv
	PATH="$(abspath $(BIN)):$$PATH" bash .ci/check_package

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench $(VENV)/fbgemm
	$(BIN)/python -m benchmarks.steps $(ARGS)

bench-all: bench
	for name in compile_time cross_entropy labels products components; do \
		$(BIN)/python -m benchmarks.$$name || exit; \
	done

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

clean:
	rm -rf .venvs site dist

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/uv
	$(INSTALL) $(VENV) --editable '.[$*]' $(JAX_PACKAGE)
	touch $@

$(VENV)/torch: | $(BIN)/uv
	$(BIN)/pip install --quiet $(TORCH)
	touch $@

# FBGEMM publishes wheels for Linux only. The benchmark says so when it is missing.
$(VENV)/fbgemm: $(VENV)/torch
	-$(INSTALL) $(VENV) --no-deps fbgemm-gpu$(if $(GPU),,-cpu)==1.8.0
	touch $@

# XLA's GPU compiler needs the plugin at JAX's own version, and neither a driver nor cuDNN.
$(CUDA)/ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(CUDA)
	$(INSTALL) $(CUDA) --editable '.[cuda-test]' 'jax$(if $(JAX),==$(JAX))'
	$(INSTALL) $(CUDA) jax-cuda12-plugin==$$($(CUDA)/bin/python -c 'import jaxlib; print(jaxlib.__version__)')
	touch $@
