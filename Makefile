PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile
# pip would compile every file, on one core. Few of those in these folders are ever imported.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 \
	-x '/(tests|transformers/models|plotly/graph_objs|databricks)/' .venv/lib || true
# Waiting threads must sleep, or two workers on two cores starve each other.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder
FAST_TESTS := $(addprefix tests/,core cli stats rules importers capture/test_loops.py \
	test_architecture.py test_interface.py)
C_SOURCES := setup.py $(shell find src -name '*.[ch]')

# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test-fast test test-full lint quick-lint setup docs bench clean

demo: .venv/built
	$(BIN)/tensorvitals demo

test-fast: .venv/dev
	$(BIN)/ruff check
	$(PYTEST) $(FAST_TESTS)

test: quick-lint
	@.ci/with-mypy env $(PYTEST)

test-full: quick-lint
	@.ci/with-mypy env $(PYTEST) -m "slow or not slow"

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

clean:
	rm -rf .venv node_modules build src/*.egg-info
	find src -name '*.so' -delete

# The package allows a range of torch; development is on one version.
.venv/torch:
	@echo "Installing into .venv, which takes a few minutes."
	$(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	touch $@

.venv/built: .venv/torch pyproject.toml $(C_SOURCES)
	$(PIP) --editable .
	$(COMPILE)
	touch $@

.venv/bench: .venv/torch pyproject.toml $(C_SOURCES)
	$(PIP) --editable ".[bench]"
	$(COMPILE)
	touch .venv/built $@

# The monitors are tested beside SpikingJelly, whose own requirements would replace our torch.
.venv/dev: .venv/torch pyproject.toml $(C_SOURCES)
	$(PIP) --editable ".[dev]"
	$(PIP) --no-deps "spikingjelly==2.0.0; python_version >= '3.11'" "loguru>=0.7,<1"
	$(COMPILE)
	touch .venv/built $@

node_modules/installed: package.json
	.ci/install-tools
	npm install --silent --no-audit --no-fund --no-package-lock
	touch $@
