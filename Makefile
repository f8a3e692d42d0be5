# Each target sets up all that it needs in .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraints constraints.txt

# Where `make test-all` finds real corpora. The checks that need them skip without it.
export TRANSFORMER_TEST_DATA ?= ../shared/data
# The notebooks are tested on Colab's Python. Those tests skip without it.
COLAB_PYTHON ?= $(shell $(BIN)/uv python find --system 3.13 2>/dev/null)

.PHONY: install quickstart test test-device test-all lint constraints

install: $(VENV)/.base

quickstart: $(VENV)/.base
	$(BIN)/transformer train --config=quickstart --workdir=workdirs/quickstart

# The models here are tiny and compiling is most of the time, so it is done without LLVM's optimiser.
test: $(VENV)/.dev
	XLA_FLAGS=--xla_backend_optimization_level=0 $(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-device: $(VENV)/.dev
	$(BIN)/pytest --device

test-all: $(VENV)/.all $(VENV)/xpk $(VENV)/colab/.wheels
	TRANSFORMER_TEST_XPK=$(abspath $(VENV))/xpk/bin/python TRANSFORMER_TEST_COLAB=$(abspath $(VENV))/colab \
		$(BIN)/pytest -n 2 --dist loadfile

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

# The TPU compiler exists only for Linux on x86-64, and not in every package index. Its tests skip without it.
$(VENV)/.all: $(VENV)/.dev
	$(INSTALL) --compile-bytecode --editable '.[dev,notebooks,wmt]'
	$(INSTALL) --editable '.[tpu]' || echo "The TPU compiler could not be installed, so its tests will skip."
	$(BIN)/pip install --quiet torch==2.13.0 peft==0.22.0
	@touch $@

# xpk pins libraries that we also use, so it gets an environment of its own.
$(VENV)/xpk: | $(BIN)/uv
	$(BIN)/uv venv --quiet --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --python $@ xpk==1.16.0

# Wheels for the notebooks to install from with no network: Colab's versions, and both sets of ours.
$(VENV)/colab/.wheels: tests/support/colab.txt pyproject.toml constraints.txt | $(BIN)/uv
	$(if $(COLAB_PYTHON),$(COLAB_WHEELS),@echo "No Python 3.13 for the notebooks. Name one with COLAB_PYTHON.")

define COLAB_WHEELS
$(COLAB_PYTHON) -m venv --clear $(@D)
$(@D)/bin/pip wheel --quiet --wheel-dir $(@D)/wheels --requirement tests/support/colab.txt uv
for version in 3.11 3.13; do \
	$(BIN)/uv pip compile --quiet --python-version $$version --constraints constraints.txt --extra pretrained pyproject.toml >$(@D)/pins.txt \
	&& $(@D)/bin/pip wheel --quiet --wheel-dir $(@D)/wheels --no-deps --requirement $(@D)/pins.txt || exit; \
done
@touch $@
endef
