# Each target sets up all that it needs in .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraints constraints.txt

# Where `make test-all` finds real corpora. The checks that need them skip without it.
export TRANSFORMER_TEST_DATA ?= ../shared/data

.PHONY: install quickstart test test-all lint constraints

install: $(VENV)/.base

quickstart: $(VENV)/.base
	$(BIN)/transformer train --config=quickstart --workdir=workdirs/quickstart

# The models here are tiny and compiling is most of the time, so it is done without LLVM's optimiser.
test: $(VENV)/.dev
	XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-all: $(VENV)/.all $(VENV)/xpk
	TRANSFORMER_TEST_XPK=$(abspath $(VENV))/xpk/bin/python $(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --upgrade --no-annotate --no-header \
		pyproject.toml --output-file constraints.txt

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --compile-bytecode --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --compile-bytecode --editable '.[dev]'
	@touch $@ $(VENV)/.base

# The TPU compiler exists only for Linux on x86-64.
$(VENV)/.all: $(VENV)/.dev
	$(INSTALL) --compile-bytecode --editable '.[dev,notebooks,wmt$(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(COMMA)tpu)]'
	$(BIN)/pip install --quiet torch==2.13.0
	@touch $@

# xpk pins libraries that we also use, so it gets an environment of its own.
$(VENV)/xpk: | $(BIN)/uv
	$(BIN)/uv venv --quiet --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --python $@ xpk==1.16.0

COMMA := ,
