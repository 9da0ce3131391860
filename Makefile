PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install quickstart test parity lint benchmarks

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "memojax needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable ".[test]"
	touch $@

$(VENV)/.parity: $(VENV)/.installed
	$(PIP) --editable ".[test,parity]"
	touch $@

quickstart: install
	$(BIN)/memojax run

test: install
	$(BIN)/python -m pytest --ignore=tests/parity

parity: $(VENV)/.parity
	$(BIN)/python -m pytest tests/parity

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmarks: $(VENV)/.parity
	$(BIN)/python -m benchmarks.all
