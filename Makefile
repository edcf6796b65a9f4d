PYTHON ?= python3
BIN := .venv/bin
# The package allows a range of torch; development is on one version.
TORCH := torch==2.13.0
# Has the CUDA build of torch, which takes 6 GB. One that exists is used as it is.
CUDA_VENV ?= .venv/cuda
CUDA_TORCH ?= 2.14.1
# The interpreter of torch 2.7's Triton fails with a later NumPy.
CUDA_NUMPY := $(if $(filter 2.7.%,$(CUDA_TORCH)),"numpy<2.3")
ON_NULL_GPU := tests/null_gpu/run $(CUDA_VENV)/bin/python
PIP := $(BIN)/python -m pip install --quiet --no-compile
# uv is several times faster, but does not read pip's settings, such as a private index.
install = $(BIN)/uv pip install --quiet --python .venv --reinstall-package tensorvitals $(1) \
	|| $(PIP) $(1)
# Other packages are large and little of them is imported, so they are compiled on first use.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 -x '/(tests|testing|onnx)/' \
	$(addprefix .venv/lib/*/site-packages/,torch sympy numpy pandas pyarrow) || true
# On two cores, a third worker fills the time in which tests wait. Waiting threads must sleep.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --dist loadgroup --no-loadscope-reorder
FAST_TESTS := $(addprefix tests/,core cli stats rules importers capture/test_loops.py \
	test_architecture.py test_interface.py)
C_SOURCES := setup.py $(shell find src -name '*.[ch]')

# Every process would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test-fast test test-full lint quick-lint setup docs bench clean
.PHONY: test-gallery test-cuda-sim bench-cuda-sim

demo: .venv/built
	$(BIN)/tensorvitals demo

test-fast: .venv/dev
	$(BIN)/ruff check
	$(PYTEST) -n 2 $(FAST_TESTS)

test: quick-lint
	@.ci/with-mypy env $(PYTEST) -n 3

test-full: quick-lint
	@.ci/with-mypy env $(PYTEST) -n 3 -m "slow or not slow"
	@$(MAKE) --no-print-directory test-gallery
	@if [ "$$(uname)" = Linux ]; then $(MAKE) --no-print-directory test-cuda-sim; fi

test-gallery: .venv/gallery
	$(BIN)/pytest tests/gallery

test-cuda-sim: .venv/built $(CUDA_VENV)/bin/pytest
	$(ON_NULL_GPU) -m pytest tests/null_gpu
	$(ON_NULL_GPU) -m pytest -p null_gpu.emulation tests/cuda

lint: quick-lint
	$(BIN)/mypy

quick-lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	npm run --silent lint

# The system's packages install beside Python's. Without a system browser, Playwright fetches one.
setup:
	@$(MAKE) --no-print-directory --silent -j 2 .venv/dev node_modules/installed
	@.ci/install-tools browser

docs: .venv/dev
	$(BIN)/mkdocs build --strict

bench: .venv/bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-cuda-sim: .venv/built $(CUDA_VENV)/bin/pytest
	$(ON_NULL_GPU) -m benchmarks.gpu_counts $(ARGS)

clean:
	rm -rf .venv node_modules build src/*.egg-info
	find src -name '*.so' -delete

.venv/torch:
	@echo "Installing into .venv, which takes a minute or two."
	$(PYTHON) -m venv .venv
	$(PIP) $(TORCH) uv
	touch $@

.venv/built: .venv/torch pyproject.toml $(C_SOURCES)
	$(call install,--editable .)
	$(COMPILE)
	touch $@

.venv/bench: .venv/torch pyproject.toml $(C_SOURCES)
	$(call install,--editable ".[bench]")
	$(COMPILE)
	touch .venv/built $@

# The monitors are tested beside SpikingJelly, whose own requirements would replace our torch.
.venv/dev: .venv/torch pyproject.toml $(C_SOURCES)
	$(call install,--editable ".[dev]")
	$(PIP) --no-deps "spikingjelly==2.0.0; python_version >= '3.11'" "loguru>=0.7,<1"
	$(COMPILE)
	touch .venv/built $@

.venv/gallery: .venv/dev
	$(call install,--editable ".[gallery]" $(TORCH))
	touch $@

$(CUDA_VENV)/bin/pytest:
	@echo "Installing the CUDA build of torch into $(CUDA_VENV), which takes a few minutes."
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet --no-compile torch==$(CUDA_TORCH) --editable . \
		hypothesis peft transformers $(CUDA_NUMPY)
	$(CUDA_VENV)/bin/pip install --quiet --no-compile pytest

node_modules/installed: package.json
	.ci/install-tools
	npm install --silent --no-audit --no-fund --no-package-lock
	touch $@
