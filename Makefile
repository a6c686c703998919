# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint bytecode

demo: $(VENV)/.installed
	$(BIN)/python examples/digits/demo.py

test: bytecode
	$(BIN)/pytest -n 2

test-slow: bytecode
	$(BIN)/pytest -m slow -n 2 --dist loadgroup

# The tests start hundreds of Pythons, which may be forbidden to write bytecode themselves.
bytecode: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q onnxcc

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin --package onnxcc.system
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("onnxcc needs Python 3.11 or later: name one with make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $(VENV)/.installed $@
