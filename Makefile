PYTHON ?= python3
BIN := .venv/bin
# Waiting threads must sleep, or two workers on two cores starve each other.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadgroup
FAST_TESTS := $(addprefix tests/,core cli stats rules importers capture/test_loops.py \
	test_architecture.py test_interface.py)
C_SOURCES := setup.py $(wildcard src/tensorvitals/session/*.c src/tensorvitals/stats/csrc/*)

.PHONY: demo test-fast test test-full lint tools docs bench clean

demo: .venv/built
	$(BIN)/tensorvitals demo

test-fast: .venv/dev .venv/spikingjelly
	$(BIN)/ruff check
	$(PYTEST) $(FAST_TESTS)

test: lint
	$(PYTEST)

test-full: lint
	$(PYTEST) -m "slow or not slow"

lint: tools .venv/dev .venv/spikingjelly node_modules/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run --silent lint

# Node.js, and the system's Chromium or Chrome, or the one that CHROMIUM names.
tools: .venv/dev
	@.ci/install-tools

docs: .venv/dev
	$(BIN)/mkdocs build --strict

bench: .venv/bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv node_modules build src/*.egg-info src/tensorvitals/session/*.so src/tensorvitals/stats/*.so

# The package allows a range of torch; development is on one version.
.venv/torch:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0
	touch $@

.venv/built: .venv/torch pyproject.toml $(C_SOURCES)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/dev .venv/bench: .venv/built
	$(BIN)/python -m pip install --quiet --editable ".[$(@F)]"
	touch $@

# The monitors are tested beside it. Its own requirements would replace our torch.
.venv/spikingjelly: .venv/torch
	$(BIN)/python -m pip install --quiet --no-deps "spikingjelly==2.0.0; python_version >= '3.11'" "loguru>=0.7,<1"
	touch $@

node_modules/installed: package.json | tools
	npm install --silent --no-audit --no-fund --no-package-lock
	touch $@
