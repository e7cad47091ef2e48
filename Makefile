PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

.PHONY: demo test test-all test-quick lint benchmark

demo: $(READY)
	$(BIN)/verl-brorl demo

test: lint
	$(BIN)/pytest -m "not slow"

test-all: lint
	$(BIN)/pytest

test-quick: $(READY)
	$(BIN)/pytest -m "not slow and not e2e and not costly"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(READY)
	$(BIN)/python benchmarks/large_n.py

$(READY): pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
